use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// Where a shell would find `program`. A name with a slash is not looked for on `PATH`.
pub(crate) fn find(program: &str) -> Option<PathBuf> {
    let folders = match program.contains('/') {
        true => vec![PathBuf::new()],
        false => std::env::split_paths(&std::env::var_os("PATH")?).collect(),
    };
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    folders.into_iter().map(|folder| folder.join(program)).find(is_program)
}
