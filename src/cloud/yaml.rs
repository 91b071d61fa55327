//! Reads YAML as the drivers' Go library does: only the first document, and the last of a repeated key.

use serde::Deserialize;
use serde_saphyr::DuplicateKeyPolicy;

pub fn first_document<T>(text: &str) -> Result<T, Box<serde_saphyr::Error>>
where
    T: Default + for<'de> Deserialize<'de>,
{
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
    let documents = serde_saphyr::from_multiple_with_options(text, options)?;
    Ok(documents.into_iter().next().unwrap_or_default())
}
