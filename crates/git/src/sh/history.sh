# What a task has done with git's history: how HEAD stands to the base, and what it has left elsewhere.
# Inputs: GIT_DIR sf_state sf_tmp sf_tab sf_base sf_head sf_result sf_tree sf_files_deleted

sf_is_ancestor() {
  [ "$1" = "$2" ] || sf_git merge-base --is-ancestor "$1" "$2"
}

# For a HEAD that lacks the base, prints `switched` if a checkout left it, or else `rewritten`. The reflog
# is read back to the last commit that had the base.
sf_how_base_was_left() (
  sf_git log -g --no-show-signature --format='%H %gs' HEAD -- 2>/dev/null | {
    sf_how=rewritten
    while read -r sf_then sf_step; do
      if sf_is_ancestor "$sf_base" "$sf_then" </dev/null 2>/dev/null; then
        echo "$sf_how"
        return
      fi
      case $sf_step in 'checkout: '*) sf_how=switched ;; *) sf_how=rewritten ;; esac
    done
    echo rewritten
  }
)

# Git takes the oldest commit that travelled for a root, so amending it gives a commit with no parent.
# Prints that oldest commit, if HEAD comes from such an amend.
sf_amended_boundary() (
  [ -s "$GIT_DIR/shallow" ] && [ -s "$GIT_DIR/logs/HEAD" ] || return 0
  grep "${sf_tab}commit (amend)" "$GIT_DIR/logs/HEAD" | while read -r sf_old _; do
    grep -qx "$sf_old" "$GIT_DIR/shallow" && sf_git cat-file commit "$sf_old" | grep -q '^parent ' || continue
    sf_git merge-base "$sf_base" "$sf_head" >/dev/null || echo "$sf_old"
    break
  done
)

# Prints what git is in the middle of, or `none`.
sf_unfinished() {
  if [ -n "$sf_files_deleted" ]; then
    echo files_deleted
  elif [ -d "$GIT_DIR/rebase-merge" ] || [ -d "$GIT_DIR/rebase-apply" ]; then
    echo rebase
  elif [ -f "$GIT_DIR/MERGE_HEAD" ]; then
    echo merge
  elif [ -f "$GIT_DIR/CHERRY_PICK_HEAD" ] || [ -f "$GIT_DIR/REVERT_HEAD" ] || [ -d "$GIT_DIR/sequencer" ]; then
    echo cherry_pick
  elif sf_has_markers; then
    echo conflict
  else
    echo none
  fi
}

# A conflict that was mended in the file counts as resolved, although it was never staged.
sf_has_markers() (
  grep -q "^[^$sf_tab]* [123]$sf_tab" "$sf_tmp/entries" || exit
  unset GIT_INDEX_FILE
  sf_git diff-files -z --name-only --diff-filter=U | xargs -0 grep -l '^<<<<<<< ' -- 2>/dev/null | grep -q .
)

# Prints `NAME COMMIT` for all that may hold work which HEAD does not lead to.
sf_list_off_head() {
  for sf_file in "$GIT_DIR"/rebase-*/orig-head "$GIT_DIR"/rebase-*/autostash; do
    [ ! -f "$sf_file" ] || echo "rebase/${sf_file##*/} $(cat "$sf_file")"
  done
  # This worktree shares its refs with the user's repository, so they outlast it.
  [ ! -f "$GIT_DIR/commondir" ] || return 0
  sf_git for-each-ref --format='%(objectname) %(refname)' refs/heads refs/tags >"$sf_tmp/refs" 2>/dev/null
  [ ! -s "$sf_tmp/refs" ] || sort "$sf_tmp/refs" "$sf_given" "$sf_given" | uniq -u | sed 's|^\([^ ]*\) refs/\(.*\)|\2 \1|'
  [ ! -e "$GIT_DIR/logs/refs/stash" ] || sf_git rev-list -g refs/stash -- | sed 's|^.\{7\}|stash/& &|'
  [ ! -e "$GIT_DIR/logs/HEAD" ] ||
    sed -n 's|.*checkout: moving from \(\([0-9a-f]\{7\}\)[0-9a-f]\{33,\}\) to .*|detached/\2 \1|p' "$GIT_DIR/logs/HEAD"
}

# sf_rescue_commit NAME COMMIT: saves work that the result does not lead to, as a patch for where it forked.
sf_rescue_commit() {
  sf_commit_id=$(sf_git rev-parse -q --verify "$2^{commit}") || return 0
  # The commits that the workspace was given are no work, and a branch saves those that it leads to.
  case $1 in detached/*) set -- "$1" --not --branches ;; *) set -- "$1" ;; esac
  sf_label=$1
  shift
  sf_own=$(
    { echo "$sf_commit_id"; printf '^%s\n' "$sf_base" "$sf_result"; sed 's/ .*//; s/^/^/' "$sf_given"; } |
      sf_git rev-list --ignore-missing --max-count=1 --stdin "$@"
  ) || return
  [ -n "$sf_own" ] || return 0
  # A stash's third parent holds its untracked files.
  case $sf_label in stash/*) sf_untracked=$(sf_git rev-parse -q --verify "$sf_commit_id^3") ;; *) sf_untracked='' ;; esac
  [ -n "$sf_untracked" ] || [ "$(sf_git rev-parse "$sf_commit_id^{tree}")" != "$sf_tree" ] || return 0
  sf_fork=$(sf_git merge-base "$sf_base" "$sf_commit_id" || sf_git hash-object -t tree --stdin </dev/null)
  {
    sf_git diff-tree -r -p --binary "$sf_fork" "$sf_commit_id" || return
    [ -z "$sf_untracked" ] || sf_git diff-tree -r -p --binary --root --no-commit-id "$sf_untracked" || return
  } >"$sf_tmp/rescue"
  sed -n 's/^+oid sha256:/oid sha256:/p' "$sf_tmp/rescue" >>"$sf_tmp/pointers"
  sf_keep C "$sf_label"
}

sf_rescue_off_head() (
  sf_given=$sf_state/refs
  [ -e "$sf_given" ] || sf_given=/dev/null
  sf_list_off_head | sort -u | while read -r sf_name sf_id; do sf_rescue_commit "$sf_name" "$sf_id" </dev/null || exit; done
)
