# Turns a work tree into a commit through a private index in $sf_tmp, so that the real index, its
# lock and HEAD are left alone. Lists without -z are quoted by git, which also unquotes them.
# Inputs: GIT_DIR sf_state sf_tmp sf_tab sf_base sf_included sf_keep_flags sf_max_size sf_artifacts sf_message sf_name
# Inputs: sf_email

sf_copy_index() {
  export GIT_INDEX_FILE="$1"
  # The copy keeps its time, or git would miss an edit made in the second of the last `add`.
  [ ! -e "$GIT_DIR/index" ] || cp -p "$GIT_DIR/index" "$1"
}

# Reads a list on stdin, and calls update-index only if it is not empty.
sf_update() (
  sf_list=$(cat)
  [ -z "$sf_list" ] || printf '%s\n' "$sf_list" | sf_git update-index "$@"
)

# Edits hide behind assume-unchanged and skip-worktree. In a sparse checkout git manages the second.
sf_clear_flags() {
  grep -q '^[a-zS]' "$sf_tmp/entries" || return 0
  sed -n "s/^[a-z] [^$sf_tab]*$sf_tab//p" "$sf_tmp/entries" | sf_update --no-assume-unchanged --stdin || return
  [ -n "$sf_sparse" ] || sed -n "s/^[sS] [^$sf_tab]*$sf_tab//p" "$sf_tmp/entries" | sf_update --no-skip-worktree --stdin
}

# Only from 2.36 does git notice a file that is there although a sparse checkout leaves it out.
sf_notice_present_files() {
  [ -n "$sf_sparse" ] && [ "$sf_minor" -lt 36 ] || return 0
  sed -n "s/^[sS] [^$sf_tab]*$sf_tab//p" "$sf_tmp/entries" >"$sf_tmp/skipped"
  [ -s "$sf_tmp/skipped" ] || return 0
  sf_update --no-skip-worktree --stdin <"$sf_tmp/skipped" && sf_git ls-files -d >"$sf_tmp/absent" || return
  # The others have not been deleted.
  grep -Fxf "$sf_tmp/skipped" "$sf_tmp/absent" | sf_update --skip-worktree --stdin
}

# Sets $sf_sparse in a sparse checkout, and then also $sf_minor, the N of git 2.N, and the flag that `add` needs there.
sf_detect_sparse() {
  sf_sparse='' sf_add_flag=''
  [ -e "$GIT_DIR/info/sparse-checkout" ] && [ "$(sf_git config --bool core.sparseCheckout)" = true ] || return 0
  sf_sparse=1
  sf_minor=$(sf_git version | sed -n 's/^git version 2\.\([0-9][0-9]*\).*/\1/p')
  # Before 2.34 there is no such flag, and `add` takes files anywhere.
  [ "${sf_minor:=99}" -lt 34 ] || sf_add_flag=--sparse
}

# Prints the HEAD of the repository in that folder, if a remote has it too.
sf_published() (
  unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
  cd "./$1" && [ -e .git ] && [ -n "$(sf_git for-each-ref --count=1 --contains HEAD refs/remotes)" ] && sf_git rev-parse HEAD
) 2>/dev/null

# Writes `COMMIT PATH` for each submodule to $sf_tmp/submodules. A new link counts only if it is in
# .gitmodules and others can fetch its commit. Any other is dropped, so that its files are found.
sf_sort_links() {
  : >"$sf_tmp/submodules"
  grep -q '^. 160000' "$sf_tmp/entries" || return 0
  sf_git ls-files -s -z | tr '\0' '\n' | sed -n "s/^160000 \([0-9a-f]*\) .$sf_tab/\1 /p" >"$sf_tmp/links"
  sf_git config -z -f .gitmodules --get-regexp '\.path$' 2>/dev/null | tr '\0' '\n' >"$sf_tmp/registered"
  while IFS= read -r sf_link; do
    sf_path=${sf_link#* }
    # shellcheck disable=SC2046
    set -- $(sf_git --literal-pathspecs ls-tree "${sf_base:-HEAD}" -- "$sf_path" 2>/dev/null | cut -f 1)
    if [ "$1" = 160000 ]; then
      printf '%s\n' "$3 $sf_path" >>"$sf_tmp/submodules"
    elif grep -qxF -e "$sf_path" "$sf_tmp/registered" && sf_published "$sf_path" >/dev/null; then
      printf '%s\n' "$sf_link" >>"$sf_tmp/submodules"
    elif [ -e "$sf_path/.git" ]; then
      sf_git update-index --force-remove -- "$sf_path" || return
    fi
  done <"$sf_tmp/links"
}

# `add` takes the files of a nested repository as ordinary ones once the index has an entry in
# there. The entry names no file, so `add` also removes it. Leaves new files in $sf_tmp/new.
# Only -k lists a repository that stands where the index has a file.
sf_open_nested() {
  while sf_git ls-files -o -k --exclude-standard >"$sf_tmp/new" || return; grep -q '/"\{0,1\}$' "$sf_tmp/new"; do
    ! cmp -s "$sf_tmp/new" "$sf_tmp/new.before" || return
    sed -n "s|^\(.*/\)\(\"\{0,1\}\)\$|100644 $(sf_empty_blob)$sf_tab\1.sandfan-none\2|p" "$sf_tmp/new" |
      sf_update --index-info && cp "$sf_tmp/new" "$sf_tmp/new.before" || return
  done
}

sf_empty_blob() {
  sf_git hash-object --stdin </dev/null
}

# sf_regular [TEST VALUE]: prints those of $sf_tmp/candidates that are regular files, and pass that test of `find`.
sf_regular() (
  [ -s "$sf_tmp/candidates" ] || return 0
  # shellcheck disable=SC2016
  xargs -0 -n 500 sh -c '
    value=$1; shift
    for path; do set -- "$@" "./$path"; shift; done
    find "$@" -prune -type f "$0" "$value" -exec sh -c '\''for path; do printf "%s\0" "${path#./}"; done'\'' sh {} +
    :' "${1:--type}" "${2:-f}" <"$sf_tmp/candidates" 2>/dev/null
)

# sf_add_placeholders LIST: gives each path an entry in the index, without reading its file.
sf_add_placeholders() {
  [ ! -s "$1" ] || xargs -0 printf "100644 $(sf_empty_blob)\t%s\0" <"$1" | sf_git update-index -z --index-info
}

# Writes the new, uncommitted files above $sf_max_size to $sf_tmp/large.
sf_find_large() {
  : >"$sf_tmp/large"
  [ -n "$sf_max_size" ] || return 0
  {
    [ ! -s "$sf_tmp/new" ] || sf_git ls-files -z -o --exclude-standard
    sf_git diff-index --cached -z --name-only --no-renames --diff-filter=A "${sf_head:-$sf_base}" --
  } >"$sf_tmp/candidates"
  sf_regular -size "+${sf_max_size}c" >"$sf_tmp/large"
}

# Writes the files that $sf_artifacts match to $sf_tmp/artifacts, and those that the base lacks to $sf_tmp/outputs.
# shellcheck disable=SC2120
sf_find_artifacts() {
  : >"$sf_tmp/artifacts" && : >"$sf_tmp/outputs" || return
  [ -n "$sf_artifacts" ] || return 0
  eval "set -- $sf_artifacts"
  sf_git ls-files -z -c -o -- "$@" >"$sf_tmp/candidates" && sf_regular >"$sf_tmp/artifacts" || return
  {
    sf_git ls-files -z -o -- "$@" && sf_git diff-index --cached -z --name-only --no-renames --diff-filter=A "$sf_base" -- "$@"
  } >"$sf_tmp/candidates" && sf_regular >"$sf_tmp/outputs"
}

# Adds everything but the paths in $sf_tmp/held, which are pinned meanwhile so that git never reads them.
sf_add() {
  if [ -s "$sf_tmp/held" ]; then
    sf_add_placeholders "$sf_tmp/held" && sf_git update-index -z --assume-unchanged --stdin <"$sf_tmp/held" || return
  fi
  # With no new file, git need not read every folder a second time.
  if [ -s "$sf_tmp/new" ] || [ ! -s "$sf_tmp/entries" ]; then sf_which=-A; else sf_which=-u; fi
  sf_git add "$sf_which" ${sf_add_flag:+"$sf_add_flag"} || return
  [ ! -s "$sf_tmp/held" ] || sf_git update-index -z --force-remove --stdin <"$sf_tmp/held"
}

sf_stage_once() {
  rm -f "$sf_tmp/index" "$sf_tmp/new.before"
  sf_copy_index "$sf_tmp/index" || return
  sf_head=$(sf_git rev-parse -q --verify 'HEAD^{commit}')
  # With no index at all, tracked files that match an ignore rule would seem deleted.
  [ -e "$sf_tmp/index" ] || [ -z "$sf_head" ] || sf_git read-tree "$sf_head" || return
  sf_git ls-files -v -s >"$sf_tmp/entries" || return
  [ -n "$sf_keep_flags" ] || sf_clear_flags || return
  sf_notice_present_files && sf_sort_links && sf_open_nested && sf_find_large && sf_find_artifacts || return
  if [ -s "$sf_tmp/large" ] || [ -s "$sf_tmp/outputs" ] || [ -s "$sf_included" ]; then
    cat "$sf_tmp/large" "$sf_tmp/outputs" "$sf_included" >"$sf_tmp/held" 2>/dev/null
  fi
  sf_add
}

# Fills $sf_tmp/index, and prints the commit that HEAD was at, if any.
# Files that come and go under a running agent can fail one try.
sf_stage() (
  sf_detect_sparse
  for _ in 1 2 3 4 5 6 7 8; do
    sf_stage_once 2>"$sf_tmp/complaint" || continue
    # Git only warns of a folder that it cannot read.
    [ -s "$sf_tmp/complaint" ] && grep -q '^warning: could not open directory .*: Permission denied$' "$sf_tmp/complaint" &&
      continue
    echo "$sf_head"
    exit
  done
  cat "$sf_tmp/complaint" >&2
  sf_fail other "cannot read the work tree"
)

# sf_keep KIND NAME: lists the file $sf_tmp/rescue as left behind, unless it is empty.
sf_keep() (
  [ -s "$sf_tmp/rescue" ] || return 0
  sf_hash=$(printf %s "$1$2" | sf_git hash-object --stdin) &&
    mv "$sf_tmp/rescue" "$sf_state/run/$sf_hash.patch" && printf '%s%s %s\0' "$1" "$sf_hash" "$2" >>"$sf_tmp/rescued"
)

# sf_commit TREE [-p PARENT]...: needs no identity, hook or signing key.
sf_commit() {
  printf '%s\n' "$sf_message" | sf_git -c user.useConfigOnly=true commit-tree --no-gpg-sign "$@" 2>/dev/null ||
    printf '%s\n' "$sf_message" | (
      export GIT_AUTHOR_NAME="$sf_name" GIT_AUTHOR_EMAIL="$sf_email"
      export GIT_COMMITTER_NAME="$sf_name" GIT_COMMITTER_EMAIL="$sf_email"
      sf_git commit-tree --no-gpg-sign "$@"
    )
}
