# Undoes keep_set_up.sh in a workspace that started from its snapshot, and prints what that printed.
# Prints nothing in any other workspace. It is safe to repeat.
# Inputs: arguments

kept=$HOME/.sandfan-set-up
[ -r "$kept/recipe" ] && read -r recipe found prefix <"$kept/recipe" && [ "$recipe $prefix" = "$1 $0" ] || exit 0
for tool in "$kept"/tools/* "$kept"/tools/bin/*; do
  case ${tool#"$kept"/tools/} in bin | 'bin/*') continue ;; esac
  ln -sfn "$tool" "$0/${tool#"$kept"/tools/}" || exit
done
[ ! -s "$kept/deleted" ] || xargs -0 rm -rf -- <"$kept/deleted" || exit
[ ! -s "$kept/empty" ] || xargs -0 mkdir -p <"$kept/empty" || exit
for files in "$kept"/files.*.tar; do
  [ ! -e "$files" ] || tar -xpmf "$files" || exit
done
echo "$found"
