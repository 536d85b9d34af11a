# Unpacks a parcel into the work tree. The parcel has a folder for the repository, 0, and one for
# each submodule. Prints `no-lfs` if LFS content had to stay out, and `extras` if an image's files stay in.
# Inputs: GIT_DIR sf_work sf_state sf_size sf_linked sf_lfs_pointers

for sf_tool in git tar; do
  command -v "$sf_tool" >/dev/null ||
    sf_fail unsupported "there is no \`$sf_tool\` in the workspace: install it, or choose an image that has it"
done
sf_parcel=$sf_state/run/parcel
rm -rf "$sf_parcel" "$sf_state/modules" "$sf_state/aside" "$sf_state/aside-since" "$sf_state/included"
rm -f "$sf_state/lacks-filters" "$sf_state/is-kept" "$sf_state/run/has-extras"
# Included files get this file's time, so that a build which came with them is older than the code.
echo >"$sf_state/started"
mkdir "$sf_parcel" && cd "$sf_parcel" && head -c "$sf_size" | tar -xmf - || sf_fail other "cannot unpack the code"
[ -e end ] || sf_fail transport "the code was cut short on its way"

# sf_stand_in NAME FILE: prints the settings that make a script of the parcel's the filter NAME.
sf_stand_in() {
  cp "$sf_parcel/$2" "$GIT_DIR/sandfan-$2" || return
  printf '[filter "%s"]\nrequired = true\n' "$1"
  for sf_step in clean smudge; do
    printf '%s = sh \\"$(git rev-parse --git-common-dir)/sandfan-%s\\" %s\n' "$sf_step" "$2" "$sf_step"
  done
}

# Gives the repository an LFS filter that works here, if the host has one.
sf_set_lfs() {
  if [ -e "$sf_from/uses-lfs" ] && command -v git-lfs >/dev/null; then
    sf_real_lfs=1
    printf '%s\n' '[lfs]' 'skipdownloaderrors = true' '[filter "lfs"]' 'process = git-lfs filter-process' \
      'clean = git-lfs clean -- %f' 'smudge = git-lfs smudge -- %f' 'required = true'
  elif [ -e "$sf_from/uses-lfs" ] && ! sf_git config filter.lfs.process >/dev/null; then
    sf_stand_in lfs lfs-filter
  else
    # Once `process` is set, even to nothing, git calls no other filter.
    [ ! -e "$sf_from/has-lfs" ] || echo no-lfs >&3
    printf '%s\n' '[filter "lfs"]' 'process =' 'required = false'
  fi 3>&1 >>"$GIT_DIR/config"
}

# Sees to it that what the repository encrypts is never committed as plain text.
sf_set_encryption() {
  [ ! -e "$sf_from/encryption-rules" ] || cat "$sf_from/encryption-rules" >>"$GIT_DIR/info/attributes" || return
  [ -e "$sf_from/absent-filters" ] || return 0
  : >"$sf_state/lacks-filters"
  while read -r sf_name; do
    sf_stand_in "$sf_name" withhold-filter >>"$GIT_DIR/config" || return
  done <"$sf_from/absent-filters"
}

sf_add_refs() {
  cp "$sf_from/refs" "$GIT_DIR/packed-refs" || return
  while read -r sf_name sf_target; do
    sf_git symbolic-ref "$sf_name" "$sf_target" || return
  done <"$sf_from/symbolic-refs"
}

# sf_make_repository GIT_DIR WORK_TREE: a new repository, whatever was there before.
sf_make_repository() {
  rm -rf "$1" "$2/.git"
  mkdir -p "${1%/*}" "$2"
  case ${#sf_commit} in 64) set -- "$1" "$2" --object-format=sha256 ;; esac
  GIT_DEFAULT_HASH=sha1 GIT_DEFAULT_REF_FORMAT=files sf_git init -q --template= ${3:+"$3"} --separate-git-dir "$1" "$2" &&
    sf_use "$1" "$2" || return
  cat "$sf_from/config" >>"$GIT_DIR/config" &&
    mv "$sf_from/info" "$GIT_DIR/" &&
    sf_git config core.attributesFile "$GIT_DIR/info/global-attributes" || return
  [ ! -s "$sf_from/shallow" ] || mv "$sf_from/shallow" "$GIT_DIR/"
  [ ! -d "$sf_from/lfs" ] || mv "$sf_from/lfs" "$GIT_DIR/"
  sf_git index-pack --stdin <"$sf_from/pack" >/dev/null && sf_git update-ref --no-deref HEAD "$sf_commit"
}

sf_check_out() (
  read -r sf_commit <"$sf_from/commit"
  IFS= read -r sf_path <"$sf_from/path"
  sf_real_lfs='' sf_used=''
  if [ "$1" = 0 ] && [ -n "$sf_linked" ]; then
    sf_use "$sf_state/git" "$sf_work" || exit
    [ ! -e "$sf_from/uses-lfs" ] || sf_set_lfs
  else
    [ -z "$(ls -A "$sf_work/$sf_path" 2>/dev/null)" ] || sf_used=1
    if [ "$1" = 0 ]; then set -- "$sf_state/git"; else set -- "$sf_state/modules/$1"; fi
    sf_make_repository "$1" "$sf_work/$sf_path" || exit
    sf_set_lfs
  fi
  sf_add_refs && sf_set_encryption || exit
  export GIT_LFS_SKIP_SMUDGE=1 SANDFAN_LFS_POINTERS="$sf_lfs_pointers"
  if [ "$1" = 0 ] && [ -e "$GIT_DIR/index" ]; then
    # A tree that is used again has its index, and lacks only some files.
    sf_git update-index -q --refresh >/dev/null
    sf_git checkout-index -a -f -u
  else
    # Every file is written, also one that a snapshot has already, so that none is older than the workspace.
    sf_git -c core.sparseCheckout=false read-tree --reset -u --no-recurse-submodules HEAD
  fi || exit
  if [ -n "$sf_used" ] && [ -e "$sf_state/base" ]; then
    sf_git clean -qffd || exit
  elif [ -n "$sf_used" ]; then
    echo extras
    : >"$sf_state/run/has-extras"
  fi
  if [ -z "$sf_path" ]; then
    if [ -n "$sf_used" ]; then sf_note_ignored; else : >"$sf_state/ignored"; fi || exit
  fi
  # Without a ref, an amend and a gc would take the base away.
  sf_git update-ref refs/worktree/sandfan/base "$sf_commit" || exit
  unset GIT_LFS_SKIP_SMUDGE
  [ -z "$sf_real_lfs" ] || [ -n "$sf_lfs_pointers" ] || [ ! -e "$sf_from/has-lfs" ] || sf_git lfs checkout >&2
)

sf_number=0
while sf_from=$sf_parcel/$sf_number; [ -d "$sf_from" ]; do
  sf_check_out "$sf_number" || sf_fail other "cannot check the code out"
  sf_number=$((sf_number + 1))
done
mv "$sf_parcel/0/refs" "$sf_state/refs" && mv "$sf_parcel/0/commit" "$sf_state/base" && cd / || exit
[ -d "$sf_parcel/included" ] || rm -rf "$sf_parcel"
