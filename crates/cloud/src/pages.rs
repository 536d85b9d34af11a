use std::collections::HashSet;

use sandfan_core::{Error, ErrorKind, Result};

const MAX_PAGES: usize = 10_000;

/// Joins the pages of a listing. `page` gets the token that the page before it returned.
///
/// A listing that goes round in circles is an error, since a short one would hide machines.
pub async fn all_pages<T, F>(page: impl Fn(Option<String>) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<(Vec<T>, Option<String>)>>,
{
    let (mut all, mut seen, mut token) = (Vec::new(), HashSet::new(), None);
    loop {
        let (items, next) = page(token).await?;
        all.extend(items);
        token = match next.filter(|next| !next.is_empty()) {
            None => return Ok(all),
            Some(next) if seen.len() < MAX_PAGES && seen.insert(next.clone()) => Some(next),
            Some(_) => return Err(Error::new(ErrorKind::Corrupt, "the vendor's listing never ends")),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_empty_token_ends_a_listing_and_a_repeated_one_fails_it() {
        let listing = async |last: &str| {
            let page =
                async |token: Option<String>| Ok((vec![token.clone()], Some(token.map_or("a", |_| last).into())));
            all_pages(page).await
        };
        assert_eq!(listing("").await.unwrap(), [None, Some("a".into())]);
        assert_eq!(listing("a").await.unwrap_err().kind(), ErrorKind::Corrupt);
    }
}
