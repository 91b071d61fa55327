//! gRPC's framing, status and timeout headers, and the limits that we set on both connections.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tonic::Code;

pub const STATUS: &str = "grpc-status";
pub const MESSAGE: &str = "grpc-message";
pub const TIMEOUT: &str = "grpc-timeout";

/// The largest message that we hold in memory. Anything larger streams through unread.
pub const MAX_MESSAGE: usize = 4 << 20;

/// The most metadata that Go's gRPC, and so nearly every driver, accepts.
pub const MAX_HEADER_LIST: u32 = 16 << 20;

/// How much of one body we accept while the other side is not reading it.
pub const STREAM_WINDOW: u32 = 1 << 20;

/// So large that streams whose reader has stalled cannot starve the others on their connection.
pub const CONNECTION_WINDOW: u32 = 1 << 30;

/// The size of the compression flag and the length that precede each message.
pub const PREFIX: usize = 5;

pub fn frame(message: &[u8]) -> Bytes {
    let mut framed = Vec::with_capacity(PREFIX + message.len());
    framed.put_u8(0);
    framed.put_u32(u32::try_from(message.len()).unwrap_or(u32::MAX));
    framed.extend(message);
    framed.into()
}

/// The length that the first message announces, unless it is compressed or too large.
fn plain_length(prefix: &[u8; PREFIX]) -> Option<usize> {
    let [compressed, length @ ..] = *prefix;
    let length = usize::try_from(u32::from_be_bytes(length)).ok()?;
    (compressed == 0 && length <= MAX_MESSAGE).then_some(length)
}

/// Whether `data` is, or may yet become, exactly one plain message within the limit.
pub fn may_be_one_message(data: &[u8]) -> bool {
    data.split_first_chunk().is_none_or(|(prefix, rest)| {
        plain_length(prefix).is_some_and(|length| rest.len() <= length)
    })
}

pub fn decode<M: prost::Message + Default>(data: &[u8]) -> Option<M> {
    let (prefix, message) = data.split_first_chunk()?;
    (plain_length(prefix)? == message.len()).then(|| M::decode(message).ok())?
}

pub fn code(headers: &HeaderMap) -> Option<Code> {
    Some(Code::from_bytes(headers.get(STATUS)?.as_bytes()))
}

pub fn set_status(headers: &mut HeaderMap, code: Code, message: &str) {
    headers.insert(STATUS, HeaderValue::from(code as i32));
    if !message.is_empty() {
        append_message(headers, message);
    }
}

/// Adds to the status message. The driver's part is not decoded, so its bytes stay as they were.
pub fn append_message(headers: &mut HeaderMap, text: &str) {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let mut message = headers
        .get(MESSAGE)
        .map_or_else(Vec::new, |it| it.as_bytes().to_vec());
    if !message.is_empty() {
        message.extend(b"; ");
    }
    message.extend(b"csi-unstick: ");
    message.extend(percent_encode(text.as_bytes(), ESCAPED).flat_map(str::bytes));
    if let Ok(message) = HeaderValue::from_bytes(&message) {
        headers.insert(MESSAGE, message);
    }
}

pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get(TIMEOUT)?.as_bytes().split_last()?;
    if digits.len() > 8 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    Some(match unit {
        b'H' => Duration::from_secs(count * 3600),
        b'M' => Duration::from_secs(count * 60),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

pub fn set_timeout(headers: &mut HeaderMap, timeout: Duration) {
    const EIGHT_DIGITS: u64 = 99_999_999;
    let text = match timeout.as_millis() {
        millis if millis <= EIGHT_DIGITS.into() => format!("{millis}m"),
        _ => format!("{}S", timeout.as_secs().min(EIGHT_DIGITS)),
    };
    if let Ok(value) = HeaderValue::try_from(text) {
        headers.insert(TIMEOUT, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &'static str, value: &'static str) -> HeaderMap {
        HeaderMap::from_iter([(name.parse().unwrap(), HeaderValue::from_static(value))])
    }

    #[test]
    fn reads_timeouts_and_ignores_malformed_ones() {
        assert_eq!(
            timeout(&with(TIMEOUT, "6M")),
            Some(Duration::from_secs(360))
        );
        assert_eq!(
            timeout(&with(TIMEOUT, "14999870u")),
            Some(Duration::from_micros(14_999_870))
        );
        for bad in ["", "S", "15", "+1S", "123456789S", "1x"] {
            assert_eq!(timeout(&with(TIMEOUT, bad)), None, "{bad}");
        }
    }

    #[test]
    fn appends_to_a_message_without_recoding_it() {
        let mut headers = with(MESSAGE, "caf%C3%A9 %zz");
        append_message(&mut headers, "100%\r\nné");
        assert_eq!(
            headers[MESSAGE],
            "caf%C3%A9 %zz; csi-unstick: 100%25%0D%0An%C3%A9"
        );
    }

    #[test]
    fn gives_up_on_a_message_as_soon_as_its_prefix_rules_it_out() {
        assert!(may_be_one_message(&[0, 0]));
        assert!(may_be_one_message(&[0, 0, 0x40, 0, 0]));
        assert!(!may_be_one_message(&[0, 0, 0x40, 0, 1]), "over the limit");
        assert!(!may_be_one_message(&[1, 0, 0, 0, 0]), "compressed");
        assert!(!may_be_one_message(&[0, 0, 0, 0, 0, 0]), "a second message");
    }
}
