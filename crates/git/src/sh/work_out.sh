# Captures the work, and prints what `wc -c` says of some files, an empty line, then those files.
# Inputs: GIT_DIR sf_token sf_work sf_state sf_tab sf_max_transfer sf_want_patch sf_set_aside sf_aside_since sf_keep_ignored
# Inputs: sf_reports_seen
# Outputs: sf_tmp sf_included sf_base sf_head sf_result sf_tree sf_files_deleted sf_max_size sf_artifacts

sf_tmp=$sf_state/run/diff.$sf_token
sf_included=$sf_state/included
mkdir "$sf_tmp" || exit
trap 'rm -rf "$sf_tmp"' EXIT
sf_files_deleted=''
if [ ! -d "$sf_work" ]; then
  [ -d "$sf_state/git" ] || sf_fail workspace_lost "the work tree no longer exists"
  # Its commits and its index are not in the tree, so they can still be saved.
  sf_files_deleted=1 sf_work=$sf_tmp/tree sf_artifacts='' sf_max_size='' sf_keep_ignored=''
  mkdir "$sf_work"
fi
read -r sf_base <"$sf_state/base" && sf_use "$sf_state/git" "$sf_work" ||
  sf_fail other "the workspace's git directory is gone, so its changes cannot be read"
[ -z "$sf_files_deleted" ] || sf_git checkout-index -a -f -q || exit

# sf_rescue PATH COMMIT [KIND]: saves what changed in a submodule or a nested worktree since that commit, as a patch.
sf_rescue() (
  cd "$sf_work/$1" 2>/dev/null && [ -n "$(ls -A)" ] || exit 0
  sf_since=$(sf_git hash-object -t tree --stdin </dev/null)
  export GIT_WORK_TREE="$PWD" GIT_INDEX_FILE="$sf_tmp/inner-index"
  rm -f "$GIT_INDEX_FILE" "$sf_tmp/new.before"
  if [ -e .git ] && sf_dir=$(unset GIT_DIR GIT_WORK_TREE; sf_git rev-parse --resolve-git-dir "$PWD/.git"); then
    GIT_DIR=$sf_dir
    sf_copy_index "$GIT_INDEX_FILE"
    sf_since=$(sf_git rev-parse -q --verify "$2^{commit}" || sf_git rev-parse -q --verify HEAD || echo "$sf_since")
  fi
  sf_inner=$(sf_git ls-files -s -z | tr '\0' '\n' | sed -n "s/^160000 \([0-9a-f]*\) .$sf_tab/\1 /p")
  sf_open_nested && sf_git add -A &&
    sf_git diff-index --cached --binary --ignore-submodules "$sf_since" -- >"$sf_tmp/rescue" && sf_keep "${3:-S}" "$1" || exit
  [ -z "$sf_inner" ] || printf '%s\n' "$sf_inner" | while IFS= read -r sf_link; do
    sf_rescue "$1/${sf_link#* }" "${sf_link%% *}" || exit
  done
)

# A worktree that the task has added inside its own is a second copy of every file. Git is told to ignore
# each, and their paths go to $sf_tmp/worktrees.
sf_find_worktrees() {
  for sf_file in "$GIT_DIR"/worktrees/*/gitdir; do
    [ -f "$sf_file" ] && IFS= read -r sf_path <"$sf_file" || continue
    case $sf_path in "$GIT_WORK_TREE"/*/.git) sf_path=${sf_path#"$GIT_WORK_TREE"/} ;; *) continue ;; esac
    printf '%s\n' "${sf_path%/.git}" >>"$sf_tmp/worktrees"
    sf_rule=$(printf '/%s\n' "${sf_path%.git}" | sed 's/[][*?\\]/\\&/g')
    grep -qsxF -e "$sf_rule" "$GIT_DIR/info/exclude" || printf '\n%s\n' "$sf_rule" >>"$GIT_DIR/info/exclude" || return
  done
}

sf_rescue_worktrees() {
  while IFS= read -r sf_path; do
    sf_git update-index --force-remove -- "$sf_path" && sf_rescue "$sf_path" "$sf_base" C </dev/null || return
  done <"$sf_tmp/worktrees"
}

# A link to a commit that exists only here would lead nowhere, so it stays as it was.
sf_settle_submodules() {
  : >"$sf_tmp/rescued"
  while IFS= read -r sf_link; do
    sf_path=${sf_link#* } sf_at=${sf_link%% *}
    if [ -e "$sf_path/.git" ]; then
      sf_at=$(sf_published "$sf_path" || echo "$sf_at")
      sf_git update-index --add --cacheinfo 160000 "$sf_at" "$sf_path" || return
    fi
    sf_rescue "$sf_path" "$sf_at" </dev/null || return
  done <"$sf_tmp/submodules"
}

# A change that is still just as it was when it was set aside goes back to what it was before.
sf_drop_by_products() {
  [ -n "$sf_set_aside" ] || [ -s "$sf_state/aside" ] || return 0
  [ -z "$sf_set_aside" ] || echo "${sf_aside_since:-$sf_base}" >"$sf_state/aside-since" || return
  sf_before=$sf_base
  [ ! -e "$sf_state/aside-since" ] || read -r sf_before <"$sf_state/aside-since"
  # Without a ref, a gc would take an earlier save away.
  [ -z "$sf_aside_since" ] || sf_git update-ref refs/worktree/sandfan/saved "$sf_aside_since^{tree}" || return
  [ "$sf_before" = "$sf_base" ] || sf_before=refs/worktree/sandfan/saved
  sf_git diff-index --cached --no-renames --ignore-submodules=none "$sf_before" -- >"$sf_tmp/changes" || return
  [ -z "$sf_set_aside" ] || cp "$sf_tmp/changes" "$sf_state/aside" || return
  # The other changes are made again afterwards, since a file and a folder displace each other.
  {
    sort "$sf_tmp/changes" "$sf_state/aside" | uniq -d | sed "s/^:\([0-7]*\) [0-7]* \([0-9a-f]*\) [^$sf_tab]*/\1 \2/"
    sort "$sf_tmp/changes" "$sf_state/aside" "$sf_state/aside" | uniq -u |
      sed "s/^:[0-7]* \([0-7]*\) [0-9a-f]* \([0-9a-f]*\) [^$sf_tab]*/\1 \2/"
  } | sf_update --index-info
}

# A rule such as `node_modules/` matches no link of that name. Once merged, such a link would replace
# the user's own folder, so it counts as ignored. Git is asked in a tree that has only the rules.
sf_drop_links_to_ignored() {
  sf_git diff-index --cached --no-renames --diff-filter=A "$sf_base" -- >"$sf_tmp/added" || return
  grep -q '^:000000 120000 ' "$sf_tmp/added" || return 0
  sed -n "s/^:000000 120000 [^$sf_tab]*$sf_tab\(.*[^\"]\)\(\"\{0,1\}\)\$/\1\/\2/p" "$sf_tmp/added" >"$sf_tmp/folders"
  mkdir "$sf_tmp/rules" || return
  sf_git ls-files -z -- ':(glob)**/.gitignore' | sf_git checkout-index -z --stdin --prefix="$sf_tmp/rules/" || return
  (cd "$sf_tmp/rules" && export GIT_WORK_TREE="$PWD" && sf_git check-ignore --no-index --stdin <"$sf_tmp/folders") |
    sed 's|/\("\{0,1\}\)$|\1|' | sf_update --force-remove --stdin
}

# Writes the files that withhold_filter.sh has kept out of git to $sf_tmp/encrypted. They stay as the base has them.
sf_find_encrypted() {
  [ -d "$GIT_DIR/sandfan-withheld" ] || return 0
  sf_git grep --cached -z -l -E -e '^sandfan-withheld [0-9a-f]{40,}$' >"$sf_tmp/encrypted"
  [ ! -s "$sf_tmp/encrypted" ] ||
    sf_git --literal-pathspecs reset -q "$sf_base" --pathspec-from-file="$sf_tmp/encrypted" --pathspec-file-nul
}

for sf_file in reports files patch pack touched included encrypted ignored pointers worktrees; do : >"$sf_tmp/$sf_file"; done
[ -z "$sf_reports_seen" ] || sf_print_reports >"$sf_tmp/reports" || exit
sf_find_worktrees || exit
sf_head=$(sf_stage) || exit
export GIT_INDEX_FILE="$sf_tmp/index"
[ -z "$sf_set_aside" ] || sf_note_ignored || exit
sf_settle_submodules && sf_rescue_worktrees && sf_find_encrypted && sf_drop_by_products && sf_drop_links_to_ignored || exit
sf_tree=$(sf_git write-tree) || exit

# The result keeps the ids of the task's commits, and has no parent that it was not built on.
sf_ancestry=descends
set -- -p "${sf_head:-$sf_base}"
sf_is_ancestor "$sf_base" "$2" || sf_ancestry=$(sf_how_base_was_left)
if [ "$sf_ancestry" != descends ] && sf_boundary=$(sf_amended_boundary) && [ -n "$sf_boundary" ]; then
  set -- -p "$sf_boundary" -p "$sf_head"
  [ "$sf_boundary" != "$sf_base" ] || sf_ancestry=descends
fi
if [ -f "$GIT_DIR/MERGE_HEAD" ]; then
  while read -r sf_other; do set -- "$@" -p "$sf_other"; done <"$GIT_DIR/MERGE_HEAD"
fi
if [ $# = 2 ] && [ "$sf_tree" = "$(sf_git rev-parse "$2^{tree}")" ]; then
  sf_result=$2
else
  sf_result=$(sf_commit "$sf_tree" "$@") || exit
fi

sf_rescue_off_head || exit
sf_has_other_work() { [ "$sf_result" != "$sf_base" ] || [ -s "$sf_tmp/artifacts" ] || [ -s "$sf_tmp/encrypted" ]; }
# Once a task's own changes have been set aside, each new ignored file was put there by hand.
[ -z "$sf_aside_since" ] || : >"$sf_state/is-kept"
if [ -n "$sf_keep_ignored" ] && { [ -e "$sf_state/is-kept" ] || ! sf_has_other_work; }; then
  sf_find_ignored || exit
fi

if [ -e "$sf_state/lacks-filters" ]; then sf_filters=lacks_filters; else sf_filters=has_filters; fi
{ echo "$sf_base $sf_result $sf_tree $sf_ancestry $sf_filters"; sf_unfinished; } >"$sf_tmp/facts"
sf_store=$GIT_DIR/lfs/objects
set -- facts reports large artifacts encrypted ignored rescued files patch pack touched included
if [ "$sf_result" != "$sf_base" ]; then
  sf_diff() {
    sf_git diff-tree -r --no-renames --no-ext-diff --no-textconv --ignore-submodules=none "$@" "$sf_base" "$sf_tree"
  }
  sf_diff -z --raw --numstat >"$sf_tmp/files" || exit
  [ -z "$sf_want_patch" ] || sf_diff -p --binary --full-index >"$sf_tmp/patch" || exit
  printf '%s\n^%s\n' "$sf_result" "$sf_base" | sf_git pack-objects -q --revs --thin --stdout >"$sf_tmp/pack" || exit
  if [ -s "$sf_included" ]; then
    cp "$sf_included" "$sf_tmp/included"
    sf_git rev-list "$sf_result" "^$sf_base" |
      sf_git diff-tree --stdin -r -m --root -z --no-commit-id --no-renames --name-only --diff-filter=d >"$sf_tmp/touched" || exit
  fi
  [ ! -d "$sf_store" ] || sf_git rev-list --objects --no-object-names --filter=blob:limit=1024 "$sf_result" "^$sf_base" |
    sf_git cat-file --batch | tr -d '\0' >>"$sf_tmp/pointers"
fi
if [ -d "$sf_store" ]; then
  for sf_oid in $(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$sf_tmp/pointers" | sort -u); do
    sf_file=$sf_store/$(printf '%.2s/%.2s' "$sf_oid" "${sf_oid#??}")/$sf_oid
    [ ! -f "$sf_file" ] || { ln -s "$sf_file" "$sf_tmp/lfs-$sf_oid" && set -- "$@" "lfs-$sf_oid"; } || exit
  done
fi
cd "$sf_tmp" && sf_sizes=$(wc -c "$@") || exit
sf_total=${sf_sizes% *}
sf_total=${sf_total##*[!0-9]}
[ "$sf_total" -le "$sf_max_transfer" ] ||
  sf_fail too_large "the change takes $sf_total bytes, and the limit is $sf_max_transfer: have git ignore large files, or name them as artifacts"
printf '%s\n\n' "$sf_sizes" && cat "$@"
