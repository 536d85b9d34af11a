# Prints a hash of what a snapshot does not carry into the next workspace: git's own state,
# changes in submodules, and the included files.
# Inputs: none
git_dir=$(git rev-parse --absolute-git-dir) || exit
{
  git rev-parse HEAD
  git for-each-ref
  git diff --cached --raw
  git status --porcelain=2 --untracked-files=normal --ignore-submodules=none | grep '^1 .. S'
  cat "$git_dir/config" "$git_dir"/info/* "$git_dir"/hooks/*
  [ ! -s "$git_dir/../included" ] || xargs -0 git hash-object --no-filters -- <"$git_dir/../included"
} 2>/dev/null | git hash-object --stdin
