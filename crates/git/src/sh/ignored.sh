# Tells the ignored files that a task has written from those that set-up left. $sf_state/ignored lists
# the second kind, and its time is when set-up ended.
# Inputs: GIT_INDEX_FILE sf_state sf_tmp

# Prints the files that the index lacks, but for caches and installed packages.
sf_list_unindexed() {
  sf_git ls-files -z -o -x node_modules/ -x .venv/ -x venv/ -x .tox/ -x __pycache__/ -x '*.pyc' -x '*.egg-info/' \
    -x .cache/ -x '.*_cache/' -x .gradle/ -x .next/ -x .turbo/ -x /target/debug/ -x /target/release/ \
    -x /target/.rustc_info.json -x CACHEDIR.TAG -x .DS_Store
}

sf_note_ignored() {
  sf_list_unindexed >"$sf_state/ignored.new" && mv "$sf_state/ignored.new" "$sf_state/ignored"
}

# Writes the ignored files that are new or changed to $sf_tmp/ignored. Many become one archive.
sf_find_ignored() (
  [ -e "$sf_state/ignored" ] || exit 0
  cp -p "$GIT_INDEX_FILE" "$sf_tmp/known-index" && export GIT_INDEX_FILE="$sf_tmp/known-index" || exit
  tr '\0' '\n' <"$sf_state/ignored" | grep -v '/$' | tr '\n' '\0' >"$sf_tmp/candidates"
  sf_regular -newer "$sf_state/ignored" >"$sf_tmp/ignored" && sf_add_placeholders "$sf_tmp/candidates" || exit
  sf_list_unindexed >"$sf_tmp/candidates" && sf_regular >>"$sf_tmp/ignored" || exit
  [ "$(($(tr -cd '\0' <"$sf_tmp/ignored" | wc -c)))" -gt 100 ] || exit 0
  tr '\0' '\n' <"$sf_tmp/ignored" | sed 's|^|./|' >"$sf_tmp/names" && : >"$sf_tmp/ignored" &&
    COPYFILE_DISABLE=1 tar -cf "$sf_tmp/rescue" -T "$sf_tmp/names" && sf_keep I ignored-files.tar
)
