/// The end of a message about an unknown name: the nearest of `known`, or else all of them.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let unknown: String = unknown.to_lowercase().chars().take(100).collect();
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&unknown, &name.to_lowercase());
    match known.iter().map(|name| (likeness(name), name)).max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((likeness, name)) if likeness >= 0.6 => format!("did you mean `{name}`?"),
        Some(_) if known.len() > 30 => format!("the choices include {}", known[..30].join(", ")),
        Some(_) => format!("the choices are {}", known.join(", ")),
        None => "there are none".into(),
    }
}
