# Prints a commit that holds a checkout or a plain folder on the host, as it is now.
# Inputs: sf_git_dir sf_work sf_tmp
# Outputs: sf_keep_flags sf_included
sf_use "$sf_git_dir" "$sf_work" || exit
sf_keep_flags=1 sf_included=/dev/null
sf_head=$(sf_stage) || exit
export GIT_INDEX_FILE="$sf_tmp/index"
sf_tree=$(sf_git write-tree) || exit
if [ -n "$sf_head" ] && [ "$sf_tree" = "$(sf_git rev-parse "$sf_head^{tree}")" ]; then
  echo "$sf_head"
else
  # The same files give the same first commit.
  [ -n "$sf_head" ] || export GIT_AUTHOR_DATE='@946684800 +0000' GIT_COMMITTER_DATE='@946684800 +0000'
  sf_commit "$sf_tree" ${sf_head:+-p "$sf_head"}
fi
