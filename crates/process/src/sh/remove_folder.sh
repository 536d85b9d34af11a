# Removes a workspace's folder.
# Inputs: folder
rm -f "$folder/ready"
# The marker goes last, so that a removal that is cut short can be listed and repeated.
for entry in "$folder"/* "$folder"/.[!.]* "$folder"/..?*; do
  [ "$entry" != "$folder/sandfan-workspace" ] && { [ -e "$entry" ] || [ -L "$entry" ]; } || continue
  rm -rf "$entry" 2>/dev/null || { chmod -R u+rwx "$entry" 2>/dev/null; rm -rf "$entry"; } || exit
done
rm -rf "$folder"
