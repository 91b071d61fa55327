//! The files that the project ships in `deploy/`.

use std::fs;

use serde_json::Value;

pub fn path(file: &str) -> String {
    crate::in_repository(&format!("deploy/{file}"))
}

pub fn text(file: &str) -> String {
    fs::read_to_string(path(file)).expect("the file is in deploy/")
}

pub fn documents(file: &str) -> Vec<Value> {
    parse(&text(file))
}

/// The documents of a YAML stream that are not empty.
pub fn parse(stream: &str) -> Vec<Value> {
    let mut documents: Vec<Value> = serde_saphyr::from_multiple(stream).expect("valid YAML");
    documents.retain(|it| !it.is_null());
    documents
}
