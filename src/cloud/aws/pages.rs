//! What the Describe calls share: filters and pages.

use aws_sdk_ec2::types::Filter;

use crate::safety::CloudFault;

/// The largest page that every Describe call accepts.
pub const PAGE: i32 = 500;

/// A list of IDs fails whole if one is unknown; a filter just leaves that one out.
pub fn filter<'a>(name: &str, ids: impl Iterator<Item = &'a str>) -> Filter {
    let values = ids.map(str::to_owned).collect();
    Filter::builder()
        .name(name)
        .set_values(Some(values))
        .build()
}

/// The items of every page. `page` is given a token, and gives that page's items and the next
/// token.
///
/// The SDK's paginator ends quietly on a repeated token, which would pass off half an answer as
/// the whole.
pub async fn all<T, E, F>(
    action: &'static str,
    page: impl Fn(Option<String>) -> F,
) -> Result<Vec<T>, E>
where
    E: From<CloudFault>,
    F: Future<Output = Result<(Option<Vec<T>>, Option<String>), E>>,
{
    let (mut all, mut token) = (Vec::new(), None);
    loop {
        let (items, next) = page(token.clone()).await?;
        all.extend(items.ok_or_else(|| CloudFault::malformed(action))?);
        match next.filter(|it| !it.is_empty()) {
            None => return Ok(all),
            next if next == token => return Err(CloudFault::malformed(action).into()),
            next => token = next,
        }
    }
}
