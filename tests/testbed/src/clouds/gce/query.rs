//! Query parameters: filters, pages and field masks.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::Request;
use serde_json::{Value, json};

use super::error::Error;

const LARGEST_PAGE: usize = 500;

pub(super) struct Query(pub BTreeMap<String, String>);

impl Query {
    pub fn of(request: &Request<Bytes>) -> Self {
        let query = request.uri().query().unwrap_or_default();
        Self(
            form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Refuses any other parameter, apart from those that every method takes.
    pub fn allow(&self, names: &[&str]) -> Result<(), Error> {
        let is_known = |it: &str| names.contains(&it) || ["alt", "fields"].contains(&it);
        let unknown = self.0.keys().find(|it| !is_known(it));
        unknown.map_or(Ok(()), |it| Err(Error::invalid(it)))
    }

    /// One page of the `items` that pass the filter.
    pub fn page(
        &self,
        kind: &str,
        mut items: Vec<Value>,
        page_size: Option<usize>,
    ) -> Result<Value, Error> {
        self.allow(&["filter", "maxResults", "pageToken"])?;
        if let Some(filter) = self.get("filter") {
            let filter = Filter::parse(filter).ok_or_else(|| Error::invalid("filter"))?;
            items.retain(|it| filter.passes(it));
        }
        let number = |name| {
            let parse = |text: &str| text.parse::<usize>().map_err(|_| Error::invalid(name));
            self.get(name).map(parse).transpose()
        };
        let sizes = number("maxResults")?.into_iter().chain(page_size);
        let start = number("pageToken")?.unwrap_or(0).min(items.len());
        let end = (start + sizes.fold(LARGEST_PAGE, usize::min)).min(items.len());
        let mut page = json!({"kind": kind});
        if start < end {
            page["items"] = json!(items[start..end]);
        }
        if end < items.len() {
            page["nextPageToken"] = json!(end.to_string());
        }
        Ok(page)
    }

    /// Keeps what `fields` asks for, which may be `a,b` or end in `items(a,b)`.
    pub fn mask(&self, document: &mut Value) {
        let Some(fields) = self.get("fields") else {
            return;
        };
        let (outer, inner) = fields.split_once('(').unwrap_or((fields, ""));
        keep(document, outer);
        if let (Some(inner), Some(Value::Array(items))) =
            (inner.strip_suffix(')'), document.get_mut("items"))
        {
            items.iter_mut().for_each(|it| keep(it, inner));
        }
    }
}

fn keep(object: &mut Value, names: &str) {
    if let Value::Object(object) = object {
        object.retain(|name, _| names.split(',').any(|it| it == name));
    }
}

/// `FIELD eq PATTERN`, for the patterns `(a|b.c)` and `.*suffix`. Any other is refused.
struct Filter<'a> {
    field: &'a str,
    alternatives: Vec<&'a str>,
}

impl<'a> Filter<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let unwrap = |text: &'a str, open, close| {
            let inside = text
                .strip_prefix(open)
                .and_then(|it| it.strip_suffix(close));
            inside.unwrap_or(text)
        };
        let (field, pattern) = text.split_once(" eq ")?;
        let alternatives: Vec<_> = unwrap(unwrap(pattern, '"', '"'), '(', ')')
            .split('|')
            .collect();
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-/.".contains(it);
        let is_known = |it: &&str| it.trim_start_matches(".*").chars().all(is_plain);
        alternatives.iter().all(is_known).then_some(Self {
            field,
            alternatives,
        })
    }

    fn passes(&self, item: &Value) -> bool {
        let value = item[self.field].as_str().unwrap_or_default();
        self.alternatives.iter().any(|it| {
            it.strip_prefix(".*")
                .map_or(value == *it, |end| value.ends_with(end))
        })
    }
}
