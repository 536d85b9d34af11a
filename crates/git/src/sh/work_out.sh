# Captures the work, and prints what `wc -c` says of some files, an empty line, then those files.

sf_tmp=$sf_state/run/diff.$sf_token
sf_included=$sf_state/included
mkdir "$sf_tmp" || exit
trap 'rm -rf "$sf_tmp"' EXIT
[ -d "$sf_work" ] || sf_fail workspace_lost "the work tree no longer exists"
read -r sf_base <"$sf_state/base" && sf_use "$sf_state/git" "$sf_work" ||
  sf_fail other "the workspace's git directory is gone, so its changes cannot be read"

# sf_keep KIND NAME: lists the patch in $sf_tmp/rescue as left behind, unless it is empty.
sf_keep() {
  [ -s "$sf_tmp/rescue" ] || return 0
  sf_hash=$(printf %s "$1$2" | sf_git hash-object --stdin) &&
    mv "$sf_tmp/rescue" "$sf_state/run/$sf_hash.patch" && printf '%s%s %s\0' "$1" "$sf_hash" "$2" >>"$sf_tmp/rescued"
}

# sf_rescue PATH COMMIT: saves what changed in a submodule since that commit, as a patch.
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
    sf_git diff-index --cached --binary --ignore-submodules "$sf_since" -- >"$sf_tmp/rescue" && sf_keep S "$1" || exit
  [ -z "$sf_inner" ] || printf '%s\n' "$sf_inner" | while IFS= read -r sf_link; do
    sf_rescue "$1/${sf_link#* }" "${sf_link%% *}" || exit
  done
)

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

# A change that is still just as it was when it was set aside goes back to what the base has.
sf_drop_by_products() {
  [ -n "$sf_set_aside" ] || [ -s "$sf_state/aside" ] || return 0
  sf_git diff-index --cached --no-renames --ignore-submodules=none "$sf_base" -- >"$sf_tmp/changes" || return
  [ -z "$sf_set_aside" ] || cp "$sf_tmp/changes" "$sf_state/aside" || return
  # The other changes are made again afterwards, since a file and a folder displace each other.
  {
    sort "$sf_tmp/changes" "$sf_state/aside" | uniq -d | sed "s/^:\([0-7]*\) [0-7]* \([0-9a-f]*\) [^$sf_tab]*/\1 \2/"
    sort "$sf_tmp/changes" "$sf_state/aside" "$sf_state/aside" | uniq -u |
      sed "s/^:[0-7]* \([0-7]*\) [0-9a-f]* \([0-9a-f]*\) [^$sf_tab]*/\1 \2/"
  } | sf_update --index-info
}

sf_is_ancestor() {
  [ "$1" = "$2" ] || sf_git merge-base --is-ancestor "$1" "$2"
}

# sf_rescue_commit NAME COMMIT: saves work that HEAD does not lead to, as a patch for the base.
sf_rescue_commit() {
  ! sf_is_ancestor "$2" "$sf_result" && [ "$(sf_git rev-parse "$2^{tree}")" != "$sf_tree" ] || return 0
  {
    sf_git diff-tree -r -p --binary "$sf_base" "$2" &&
      case $1 in stash/*) ! sf_git rev-parse -q --verify "$2^3" >/dev/null || sf_git diff-tree -r -p --binary --root --no-commit-id "$2^3" ;; esac
  } >"$sf_tmp/rescue" && sf_keep C "$1"
}

# A linked worktree's branches and stashes are in the user's repository already.
sf_list_off_head() {
  for sf_file in "$GIT_DIR"/rebase-*/orig-head "$GIT_DIR"/rebase-*/autostash; do
    [ ! -f "$sf_file" ] || echo "rebase/${sf_file##*/} $(cat "$sf_file")"
  done
  [ ! -f "$GIT_DIR/commondir" ] || return 0
  sf_git for-each-ref --format='%(refname:lstrip=1) %(objectname)' refs/heads
  sf_git rev-list -g refs/stash -- 2>/dev/null | sed 's|^.\{7\}|stash/& &|'
}

sf_stage
sf_settle_submodules && sf_drop_by_products && sf_tree=$(sf_git write-tree) || exit

# The result descends from the base and keeps the ids of the agent's commits, even after an amend.
if [ -z "$sf_head" ] || sf_is_ancestor "$sf_head" "$sf_base"; then
  set -- -p "$sf_base"
elif sf_is_ancestor "$sf_base" "$sf_head"; then
  set -- -p "$sf_head"
else
  set -- -p "$sf_base" -p "$sf_head"
fi
if [ -f "$GIT_DIR/MERGE_HEAD" ] && read -r sf_other <"$GIT_DIR/MERGE_HEAD"; then set -- "$@" -p "$sf_other"; fi
if [ $# = 2 ] && [ "$sf_tree" = "$(sf_git rev-parse "$2^{tree}")" ]; then
  sf_result=$2
else
  sf_result=$(sf_commit "$sf_tree" "$@") || exit
fi

sf_list_off_head | while read -r sf_label sf_other; do sf_rescue_commit "$sf_label" "$sf_other" </dev/null || exit; done || exit

echo "$sf_base $sf_result $sf_tree" >"$sf_tmp/ids"
for sf_file in files patch pack touched included; do : >"$sf_tmp/$sf_file"; done
set -- ids large artifacts rescued files patch pack touched included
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
  sf_store=$GIT_DIR/lfs/objects
  [ ! -f "$GIT_DIR/commondir" ] || sf_store=$GIT_DIR/../../lfs/objects
  [ ! -d "$sf_store" ] || for sf_oid in $(
    sf_git rev-list --objects --no-object-names --filter=blob:limit=1024 "$sf_result" "^$sf_base" |
      sf_git cat-file --batch | tr -d '\0' | sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' | sort -u
  ); do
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
