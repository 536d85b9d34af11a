# Prints a file's length on one line, and then the file.
# Inputs: sf_work sf_state sf_path sf_limit
case $sf_path in
  "$sf_state"/*) ;;
  *) cd "$sf_work" 2>/dev/null || sf_fail workspace_lost "the work tree no longer exists" ;;
esac
[ -e "$sf_path" ] || sf_fail not_found "there is no file $sf_path"
[ -f "$sf_path" ] || sf_fail invalid_input "$sf_path is not a regular file"
sf_length=$(wc -c <"$sf_path") || exit
[ "$((sf_length))" -le "$sf_limit" ] || sf_fail too_large "$sf_path is larger than the limit of $sf_limit bytes"
echo "$((sf_length))"
[ "$((sf_length))" = 0 ] || head -c "$((sf_length))" <"$sf_path"
