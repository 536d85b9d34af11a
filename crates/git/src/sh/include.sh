# Unpacks ignored files that the user asked for, and notes them so that no diff takes them in.
# Inputs: sf_work sf_state sf_size
sf_parcel=$sf_state/run/parcel
mkdir -p "$sf_parcel" && cd "$sf_parcel" && head -c "$sf_size" | tar -xmf - || sf_fail other "cannot unpack included files"
[ -e end ] || sf_fail transport "included files were cut short on their way"
mv list "$sf_state/included" || exit
cat exclude >>"$sf_state/git/info/exclude" || exit
cd "$sf_work" && tar -xpmf "$sf_parcel/files.tar" || exit
[ ! -s "$sf_parcel/regular" ] || xargs -0 touch -r "$sf_state/started" -- <"$sf_parcel/regular" || exit
cat "$sf_state/included" >>"$sf_state/ignored" && rm -rf "$sf_parcel"
