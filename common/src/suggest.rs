//! The help line for a name that is not known.

/// Names the nearest of `known` to `typed`, or lists them when none is near.
pub fn nearest<S: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = S>) -> String {
    const LISTED: usize = 20;
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let likeness =
        |name: &str| strsim::normalized_damerau_levenshtein(&typed.to_lowercase(), &name.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        None => "there are none".to_owned(),
        Some(best) if likeness(best) >= 0.5 => format!("did you mean `{best}`?"),
        Some(_) => {
            let more = if known.len() > LISTED { ", ..." } else { "" };
            format!("choose from `{}`{more}", known[..known.len().min(LISTED)].join("`, `"))
        }
    }
}
