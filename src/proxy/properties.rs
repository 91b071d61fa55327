//! What holds of HTTP/2 frames, gRPC's framing and headers, and socket addresses.

use std::time::Duration;

use bytes::BytesMut;
use http::{HeaderMap, HeaderValue};
use prost::Message;
use tokio_util::codec::Decoder;
use tonic::{Code, Status};

use super::authority::AuthorityRewriter;
use super::{Address, grpc};
use crate::properties::{Property, dice, owned};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

pub const HTTP2: Property = Property {
    check: rewriting_is_final_however_the_bytes_arrive,
    samples: || {
        let calls: [&[u8]; 3] = [
            // The second call names the authority by its place in the table.
            b"\0\0\x07\x01\x04\0\0\0\x01\x83\x86\x84\x41\x02/a\0\0\x02\0\x01\0\0\0\x01hi\
              \0\0\x04\x01\x04\0\0\0\x03\x7e\x02%b",
            // Padding, a priority and a continuation.
            b"\0\0\x0a\x01\x28\0\0\0\x01\x02\0\0\0\0\x0f\x01\x03\0\0\0\0\x03\x09\x04\0\0\0\x01/a/",
            // A spelled-out name, and a value in Huffman's code.
            b"\0\0\x0e\x01\x04\0\0\0\x01\x40\x0a:authority\x81\x63",
        ];
        calls.map(|it| [PREFACE, it].concat()).into()
    },
    cases: 1000,
};

/// What h2 gets to read, if `bytes` arrive `chunk` at a time.
pub fn rewritten(bytes: &[u8], chunk: usize) -> Vec<u8> {
    let mut rewriter = AuthorityRewriter::default();
    let (mut input, mut output) = (BytesMut::new(), Vec::new());
    for chunk in bytes.chunks(chunk) {
        input.extend_from_slice(chunk);
        while let Some(passed) = rewriter.decode(&mut input).expect("it never fails") {
            output.extend_from_slice(&passed);
        }
    }
    output
}

fn rewriting_is_final_however_the_bytes_arrive(bytes: &[u8]) -> bool {
    let whole = rewritten(bytes, usize::MAX);
    let chunk = dice(bytes).usize(1..40);
    assert!(rewritten(bytes, chunk) == whole, "in chunks of {chunk}");
    assert!(rewritten(&whole, usize::MAX) == whole, "rewritten twice");
    !bytes.starts_with(&whole)
}

pub const GRPC: Property = Property {
    check: |bytes| {
        a_status_message_reaches_the_client(&String::from_utf8_lossy(bytes));
        only_one_whole_message_is_decoded(bytes) | a_timeout_is_never_lengthened(bytes)
    },
    samples: || {
        let mut samples = owned(&["15S", "99999999H", "250000u", "1500m", "2M", "7n"]);
        samples.push(grpc::frame(b"\x0a\x10a volume's name.").into());
        samples
    },
    cases: 1000,
};

fn only_one_whole_message_is_decoded(bytes: &[u8]) -> bool {
    let decode = grpc::decode::<Vec<u8>>;
    assert_eq!(decode(&grpc::frame(bytes)), Vec::decode(bytes).ok());
    let hopes = (0..=bytes.len()).map(|end| grpc::may_be_one_message(&bytes[..end]));
    assert!(hopes.rev().is_sorted(), "a later chunk undid a refusal");
    let is_decoded = decode(bytes).is_some();
    if is_decoded {
        assert_eq!(grpc::frame(&bytes[grpc::PREFIX..]), bytes);
        assert!(grpc::may_be_one_message(bytes));
        assert!(!grpc::may_be_one_message(&[bytes, &[0]].concat()));
    }
    is_decoded
}

fn a_timeout_is_never_lengthened(bytes: &[u8]) -> bool {
    let mut headers = HeaderMap::new();
    if let Ok(value) = HeaderValue::from_bytes(bytes) {
        headers.insert(grpc::TIMEOUT, value);
    }
    let Some(given) = grpc::timeout(&headers) else {
        return false;
    };
    grpc::set_timeout(&mut headers, given);
    let passed = grpc::timeout(&headers).expect("we read what we write");
    let longest = Duration::from_secs(99_999_999);
    assert!(passed <= given);
    assert!(given.min(longest) - passed < Duration::from_millis(1));
    true
}

fn a_status_message_reaches_the_client(text: &str) {
    let mut headers = HeaderMap::new();
    headers.insert(grpc::MESSAGE, HeaderValue::from_static("100%25"));
    grpc::set_status(&mut headers, Code::Aborted, &format!("{text}."));
    let status = Status::from_header_map(&headers).expect("it has a status");
    assert_eq!(grpc::code(&headers), Some(Code::Aborted));
    assert_eq!(status.message(), format!("100%; csi-unstick: {text}."));
}

pub const ADDRESS: Property = Property {
    check: |bytes| an_address_is_its_path_in_every_spelling(&String::from_utf8_lossy(bytes)),
    samples: || owned(&["/csi/a:b.sock", "unix:csi.sock", "unix:///csi/csi.sock"]),
    cases: 1000,
};

fn an_address_is_its_path_in_every_spelling(text: &str) -> bool {
    let Ok(address) = text.parse::<Address>() else {
        return false;
    };
    let path = address.path().to_str().expect("it came from text");
    let scheme = text.strip_suffix(path).expect("the path is as written");
    assert!(["", "unix:", "unix://"].contains(&&*scheme.to_ascii_lowercase()));
    assert!((1..108).contains(&path.len()) && !path.contains('\0'));
    assert!(!address.to_string().contains(char::is_control));
    if path.starts_with('/') {
        assert_eq!(path.parse().as_ref(), Ok(&address));
        assert_eq!(format!("unix://{path}").parse(), Ok(address));
    }
    true
}
