//! What holds of the values that flags and arguments take, and of a disk's serial.

use std::time::Duration;

use super::flags::duration;
use super::inject::image;
use super::serving::http_endpoint;
use super::subject::Subject;
use crate::admin::wait_detached::host;
use crate::cluster::{driver_name, object_name};
use crate::properties::{Property, dice, is_inert, owned};
use crate::safety::Span;

const YEAR: u64 = 365 * 24 * 3600;

pub const COMMAND_LINE: Property = Property {
    check: |bytes| {
        let shown = Duration::from_secs(dice(bytes).u64(1..=YEAR));
        assert_eq!(duration(&Span(shown).to_string()), Ok(shown));
        let text = &String::from_utf8_lossy(bytes);
        a_duration_means_what_it_does_in_go(text)
            | a_name_is_safe_in_a_url(text)
            | an_image_is_one_word(text)
            | an_endpoint_reads_back(text)
    },
    samples: || {
        let durations = ["90s", "1h30m", "1.5h", "8760h", "2s500ms"];
        let names = ["ebs.csi.AWS.com", "pvc/data-0", "Node/a.b", "r.io/a:1"];
        owned(&[&durations[..], &names, &["[::1]:9810", ":80"]].concat())
    },
    cases: 2000,
};

/// By the grammar of Go's `time.ParseDuration`.
fn seconds_in_go(mut text: &str) -> Option<f64> {
    let is_numeric = |it: char| it.is_ascii_digit() || it == '.';
    let mut seconds = 0.0;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|it| !is_numeric(it))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeric).unwrap_or(rest.len()));
        let unit = match unit {
            "h" => 3600.0,
            "m" => 60.0,
            "s" => 1.0,
            "ms" => 1e-3,
            "us" | "µs" => 1e-6,
            "ns" => 1e-9,
            _ => return None,
        };
        seconds += number.parse::<f64>().ok()? * unit;
        text = rest;
    }
    Some(seconds)
}

fn a_duration_means_what_it_does_in_go(text: &str) -> bool {
    let Ok(ours) = duration(text) else {
        return false;
    };
    assert!(!ours.is_zero() && ours <= Duration::from_secs(YEAR));
    // We also take longer names for the units, as in `2min`.
    if let Some(theirs) = seconds_in_go(text) {
        assert!((ours.as_secs_f64() - theirs).abs() < 1e-6);
    }
    true
}

fn a_name_is_safe_in_a_url(text: &str) -> bool {
    let (namespace, named) =
        Subject::parse(text).map_or((None, None), |it| (it.namespace, it.name));
    let driver = driver_name(text).map(|it| it.to_ascii_lowercase());
    let names = [namespace, named, driver.ok(), object_name(text).ok()];
    for name in names.iter().flatten() {
        assert!(is_inert(name) && name.len() <= 253, "{name}");
        assert_eq!(object_name(name).as_ref(), Ok(name));
    }
    names.iter().any(Option::is_some)
}

fn an_image_is_one_word(text: &str) -> bool {
    let image = image(text).inspect(|it| {
        assert_eq!(it, text);
        assert!(it.bytes().all(|it| it.is_ascii_graphic()) && !it.starts_with('-'));
    });
    image.is_ok()
}

fn an_endpoint_reads_back(text: &str) -> bool {
    let Ok((host, port)) = http_endpoint(text) else {
        return false;
    };
    assert!(!host.is_empty());
    assert_eq!(http_endpoint(&format!("[{host}]:{port}")), Ok((host, port)));
    true
}

/// The ID keeps every digit of the serial, and names the same volume when it is the serial itself.
pub const SERIAL: Property = Property {
    check: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let Some(id) = host::volume_id(&text) else {
            return false;
        };
        assert!(is_inert(&id) && id.starts_with("vol-"), "{id}");
        assert_eq!(id.replace('-', ""), text.trim().replace('-', ""));
        assert_eq!(host::volume_id(&id), Some(id));
        true
    },
    samples: || owned(&["vol0123456789abcdef0\n", "vol0123abcd         \n"]),
    cases: 1000,
};
