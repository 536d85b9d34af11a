# Puts in place the ignored files that the user asked for, and notes them so that no diff takes them in.
# code_in.sh has unpacked them with the code.
# Inputs: sf_work sf_state
sf_from=$sf_state/run/parcel/included
mv "$sf_from/list" "$sf_state/included" || exit
cat "$sf_from/exclude" >>"$sf_state/git/info/exclude" || exit
cd "$sf_work" && tar -xpmf "$sf_from/files.tar" || exit
[ ! -s "$sf_from/regular" ] || xargs -0 touch -r "$sf_state/started" -- <"$sf_from/regular" || exit
cat "$sf_state/included" >>"$sf_state/ignored" && rm -rf "$sf_state/run/parcel"
