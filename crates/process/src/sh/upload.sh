cd "$sf_work" 2>/dev/null || sf_fail workspace_lost "the work tree no longer exists"
[ ! -e "$sf_path" ] || [ -f "$sf_path" ] || sf_fail invalid_input "$sf_path exists and is not a regular file"
sf_new=$sf_state/run/upload.$sf_token
sf_receive "$sf_new"
if [ -e "$sf_path" ]; then
  cat "$sf_new" >"$sf_path"
else
  mkdir -p "${sf_path%/*}/" && mv "$sf_new" "$sf_path"
fi
sf_code=$?
[ ! -e "$sf_new" ] || rm -f "$sf_new"
exit "$sf_code"
