/// Replaces each mention of the folder `from` in `text` by `to`. `None` if there is none. A longer name
/// that starts or ends alike is another folder.
pub fn relocate(text: &str, from: &str, to: &str) -> Option<String> {
    let is_in_a_name = |char: char| char.is_alphanumeric() || "-_.~".contains(char);
    let mut moved = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(from) {
        let end = start + from.len();
        // A path may follow a flag, as in `-I/path`.
        let word = text[..start].rsplit([' ', ':', '=']).next().unwrap_or_default();
        let is_flag = word.len() == 2 && word.starts_with('-');
        if (is_flag || !word.ends_with(is_in_a_name)) && !text[end..].starts_with(is_in_a_name) {
            moved.extend([&text[copied..start], to]);
            copied = end;
        }
    }
    (copied > 0).then(|| moved + &text[copied..])
}

/// Whether a file in a Python environment is of a kind that holds the path of an editable install.
pub fn is_editable_install(file: &std::path::Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("__editable__") || name.ends_with(".pth") || name.ends_with(".egg-link")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folder_itself_moves() {
        let moved = |text| relocate(text, "/app", "/work");
        assert_eq!(moved("#!/app/bin/python -I/app/x '/app'").unwrap(), "#!/work/bin/python -I/work/x '/work'");
        assert_eq!(moved("/app-old:/usr/app:/application"), None);
    }
}
