# Marks a folder as one of our workspaces. Prints `ready` if it is a finished one already.
# Inputs: folder agent name
[ ! -e "$folder/ready" ] || { printf ready; exit; }
umask 077
mkdir -p "$folder" || sf_fail other "cannot make the workspace's folder"
if [ -e "$folder/sandfan-workspace" ]; then
  # A create was cut short, so there is no work here yet. Its checkout may still be running.
  sf_kill_all
  rm -rf "${folder:?}/work" "${folder:?}/state"
else
  [ -z "$(ls -A "$folder")" ] || sf_fail invalid_input "$folder exists, and is not a workspace of ours"
fi
echo "$agent $name" >"$folder/sandfan-workspace"
