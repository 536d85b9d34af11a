# Runs git with the same settings as on the host.
# Inputs: sf_overrides
# Outputs: GIT_DIR GIT_WORK_TREE
export LC_ALL=C GIT_TERMINAL_PROMPT=0 GIT_NO_REPLACE_OBJECTS=1 GIT_OPTIONAL_LOCKS=0
unset GIT_DIFF_OPTS GIT_GLOB_PATHSPECS GIT_ICASE_PATHSPECS GIT_LITERAL_PATHSPECS GIT_NOGLOB_PATHSPECS

sf_git() {
  # shellcheck disable=SC2086
  git $sf_overrides "$@"
}

# sf_use GIT_DIR WORK_TREE: names both outright. If a task deleted its `.git`, git would otherwise
# find the user's checkout above it.
sf_use() {
  cd -P "$1" && GIT_DIR=$PWD && cd -P "$2" && export GIT_DIR GIT_WORK_TREE="$PWD"
}
