# Kills every process of a workspace. With $sf_for_good, it first closes the workspace to new commands.
# Inputs: sf_state sf_for_good
# Outputs: sf_leaders
if [ -n "$sf_for_good" ] && [ -d "$sf_state/run" ]; then mv "$sf_state/run" "$sf_state/over"; fi
sf_leaders=''
for sf_file in "$sf_state/run/commands" "$sf_state/over/commands"; do
  [ ! -r "$sf_file" ] || while read -r sf_sign sf_pid _; do
    [ "$sf_sign" != + ] || sf_leaders="$sf_leaders $sf_pid"
  done <"$sf_file"
done
sf_stop KILL 0
