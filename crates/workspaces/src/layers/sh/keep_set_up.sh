# Moves what set-up made, and a snapshot would drop, to where it stays: the programs under the prefix
# $0, and changes to the work tree that git does not ignore. $1 is the recipe. Prints `files` if there
# are such changes, or else `tools` if there are programs; or only `running` if a process was left.
# Inputs: arguments

read -r before <"$0/before" && rm "$0/before" || exit
for process in /proc/[0-9]*; do
  case " $before " in *" $process "*) continue ;; esac
  # A daemon that rewrites its title loses its variables, but is an orphan. Our own shells are not left.
  if grep -qs SANDFAN_SNAPSHOT= "$process/environ" || {
    grep -qs '^PPid:[[:space:]]*1$' "$process/status" && grep -qs . "$process/cmdline" &&
      ! grep -qs sf_line "$process/cmdline" && [ -d "$process" ]
  }; then
    echo running
    exit
  fi
done

kept=$HOME/.sandfan-set-up found=''
rm -rf "$kept" && mkdir -p "$kept/tools/bin" || exit
for tool in "$0"/* "$0"/bin/*; do
  case ${tool#"$0"/} in '*' | 'bin/*' | bin | reports | bash-env | bin/sandfan-report) continue ;; esac
  mv "$tool" "$kept/tools/${tool#"$0"/}" && found=tools || exit
done

{ git diff HEAD -z --name-only --no-renames --diff-filter=d && git ls-files -z -o --exclude-standard; } >"$kept/changed" &&
  git diff HEAD -z --name-only --no-renames --diff-filter=D >"$kept/deleted" || exit
# shellcheck disable=SC2016
git ls-files -z -o --directory --exclude-standard |
  xargs -0 sh -ec 'for path; do case $path in */) find "./$path" -type d -empty -print0 ;; esac; done' sh >"$kept/empty" || exit
# shellcheck disable=SC2016
if [ -s "$kept/changed" ] || [ -s "$kept/deleted" ] || [ -s "$kept/empty" ]; then
  found=files
  [ ! -s "$kept/changed" ] ||
    xargs -0 sh -ec 'for path; do set -- "$@" "./$path"; shift; done; tar -cf "$0/files.$$.tar" "$@"' "$kept" <"$kept/changed" ||
    exit
fi
echo "$1 ${found:-tools} $0" >"$kept/recipe" && echo "$found"
