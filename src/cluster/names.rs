//! Checks of the names that people give us, and that we then put in URLs.

/// A driver's name becomes part of our Lease's name.
pub fn driver_name(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63
        && object_name(&text.to_ascii_lowercase()).is_ok_and(|it| it.len() == text.len());
    valid
        .then(|| text.to_owned())
        .ok_or_else(|| "expected a CSI driver's name, such as ebs.csi.aws.com".to_owned())
}

pub fn object_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let valid = name.len() <= 253
        && name.starts_with(plain)
        && name.ends_with(plain)
        && name.chars().all(|it| plain(it) || matches!(it, '-' | '.'));
    valid
        .then(|| name.to_owned())
        .ok_or_else(|| "expected a Kubernetes name: a-z, 0-9, '-' and '.'".to_owned())
}
