//! Random clients, in every spelling that HPACK and the framing allow. h2 itself is the judge.

use std::collections::VecDeque;

use bytes::BufMut;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::AsyncWriteExt;

use super::*;
use crate::properties::tests::config;
use crate::proxy::properties::{HTTP2, PREFACE, rewritten};

/// What a client sends, and what the service must see.
const AUTHORITIES: [(&str, &str); 6] = [
    ("localhost", "localhost"),
    ("[::1]:80", "[::1]:80"),
    ("/csi/csi.sock", "-csi-csi.sock"),
    ("csi%2Fcsi.sock", "csi-2Fcsi.sock"),
    ("unix:///é x", "unix-------x"),
    ("/", "-"),
];

#[derive(Clone, Debug)]
struct Call {
    /// One of `AUTHORITIES`, and how many letters follow it.
    authority: (usize, usize),
    /// The lengths of its metadata, which churn the table.
    metadata: Vec<usize>,
}

impl Call {
    fn authority(&self) -> (String, String) {
        let ((sent, seen), tail) = (AUTHORITIES[self.authority.0], "0".repeat(self.authority.1));
        (format!("{sent}{tail}"), format!("{seen}{tail}"))
    }

    fn metadata(&self) -> Vec<String> {
        self.metadata.iter().map(|it| "v".repeat(*it)).collect()
    }
}

fn calls() -> impl Strategy<Value = Vec<Call>> {
    let length = prop_oneof![6 => Just(0_usize), 2 => 110..130_usize, 1 => 0..300_usize];
    let metadata = vec(
        prop_oneof![9 => 0..1500_usize, 1 => 16_200..16_400_usize],
        0..3,
    );
    let call = ((0..AUTHORITIES.len(), length), metadata);
    vec(
        call.prop_map(|(authority, metadata)| Call {
            authority,
            metadata,
        }),
        1..12,
    )
}

/// An encoder that makes each free choice at random.
struct Client {
    rng: fastrand::Rng,
    table: VecDeque<(&'static str, String)>,
    sent: Vec<u8>,
}

impl Client {
    fn bytes_of(calls: &[Call], seed: u64) -> Vec<u8> {
        let mut client = Self {
            rng: fastrand::Rng::with_seed(seed),
            table: VecDeque::new(),
            sent: PREFACE.to_vec(),
        };
        for (call, stream) in calls.iter().zip((1..).step_by(2)) {
            // POST, http and the path /.
            let mut block = vec![0x83, 0x86, 0x84];
            client.field(":authority", &call.authority().0, &mut block);
            for value in call.metadata() {
                client.field("x", &value, &mut block);
            }
            client.headers(stream, &block);
            // Data that looks like a header block.
            client.frame(0x0, 0x1, stream, b"\0\0\x03\x01\x04\0\0\0\x01\x41\x01/");
        }
        client.sent
    }

    fn field(&mut self, name: &'static str, value: &str, block: &mut Vec<u8>) {
        let exact = self
            .table
            .iter()
            .position(|it| it.0 == name && it.1 == value);
        if let Some(position) = exact.filter(|_| self.rng.u8(..4) > 0) {
            return integer(0x80, 7, 62 + position, block);
        }
        let dynamic = self
            .table
            .iter()
            .rposition(|it| it.0 == name)
            .map(|it| 62 + it);
        let indexes = [Some(0), dynamic, (name == ":authority").then_some(1)];
        let index = self.rng.choice(indexes).flatten().unwrap_or(0);
        let (kind, prefix) = self
            .rng
            .choice([(0x40, 6), (0x40, 6), (0x00, 4), (0x10, 4)])
            .unwrap();
        integer(kind, prefix, index, block);
        if index == 0 {
            self.text(name, block);
        }
        self.text(value, block);
        if kind == 0x40 {
            self.table.push_front((name, value.to_owned()));
            while self
                .table
                .iter()
                .map(|it| 32 + it.0.len() + it.1.len())
                .sum::<usize>()
                > 4096
            {
                self.table.pop_back();
            }
        }
    }

    fn text(&mut self, text: &str, block: &mut Vec<u8>) {
        let (mut bytes, mut flag) = (text.as_bytes().to_vec(), 0);
        if self.rng.bool() {
            (bytes, flag) = (Vec::new(), 0x80);
            httlib_huffman::encode(text.as_bytes(), &mut bytes).unwrap();
        }
        integer(flag, 7, bytes.len(), block);
        block.extend(bytes);
    }

    fn headers(&mut self, stream: u32, mut block: &[u8]) {
        let (padding, has_priority) = (self.rng.bool().then(|| self.rng.u8(..)), self.rng.bool());
        let mut payload = Vec::from_iter(padding);
        payload.extend(
            has_priority
                .then_some([0, 0, 0, 0, 15])
                .into_iter()
                .flatten(),
        );
        // A first cut among the pseudo-headers, or none.
        let cut = if self.rng.bool() {
            self.rng.usize(..30)
        } else {
            16_000
        };
        payload.extend(block.split_off(..cut.min(block.len())).unwrap());
        payload.extend(vec![0; padding.unwrap_or(0).into()]);
        let flags = u8::from(padding.is_some()) * 0x8 + u8::from(has_priority) * 0x20;
        self.frame(
            0x1,
            flags + u8::from(block.is_empty()) * 0x4,
            stream,
            &payload,
        );
        while !block.is_empty() {
            let fragment = block.split_off(..block.len().min(1 << 14)).unwrap();
            self.frame(0x9, u8::from(block.is_empty()) * 0x4, stream, fragment);
        }
    }

    fn frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.sent.put_uint(payload.len() as u64, 3);
        self.sent.extend([kind, flags]);
        self.sent.put_u32(stream);
        self.sent.extend(payload);
    }
}

fn integer(flags: u8, prefix: u32, value: usize, block: &mut Vec<u8>) {
    let full = (1 << prefix) - 1;
    block.push(flags | value.min(full) as u8);
    if let Some(more) = value.checked_sub(full) {
        // HPACK's continuation bytes are a protobuf varint.
        prost::encoding::encode_varint(more as u64, block);
    }
}

/// The authority and the metadata of each request.
#[tokio::main(flavor = "current_thread")]
async fn served(bytes: &[u8], count: usize) -> Vec<(String, Vec<String>)> {
    let (mut client, socket) = UnixStream::pair().unwrap();
    let bytes = bytes.to_vec();
    // The task returns the socket, which stays open for as long as we hold the task's handle.
    let _client = tokio::spawn(async move { client.write_all(&bytes).await.map(|()| client) });
    let mut connection = h2::server::handshake(rewriting(socket)).await.unwrap();
    let mut seen = Vec::new();
    for _ in 0..count {
        let next = tokio::time::timeout(std::time::Duration::from_secs(10), connection.accept());
        let (request, _) = next.await.expect("h2 accepts the call").unwrap().unwrap();
        let metadata = request.headers().get_all("x").iter();
        let metadata = metadata.map(|it| it.to_str().unwrap().to_owned()).collect();
        seen.push((request.uri().authority().unwrap().to_string(), metadata));
    }
    seen
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn h2_serves_every_call_with_its_metadata(calls in calls(), seed: u64) {
        let expected: Vec<_> = calls.iter().map(|it| (it.authority().1, it.metadata())).collect();
        prop_assert_eq!(served(&Client::bytes_of(&calls, seed), calls.len()), expected);
    }

    #[test]
    fn a_client_that_h2_accepts_is_not_touched(mut calls in calls(), seed: u64, chunk in 1..5000_usize) {
        calls.iter_mut().for_each(|it| it.authority.0 %= 2);
        let bytes = Client::bytes_of(&calls, seed);
        prop_assert!(rewritten(&bytes, chunk) == bytes);
    }

    #[test]
    fn how_the_bytes_arrive_makes_no_difference(
        calls in calls(),
        seed: u64,
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        let mut bytes = Client::bytes_of(&calls, seed);
        let early = bytes.len().min(200);
        damage.into_iter().for_each(|(at, byte)| bytes[at.index(early)] = byte);
        (HTTP2.check)(&bytes);
    }
}

#[test]
fn a_block_that_never_ends_is_held_only_up_to_the_limit() {
    let start = [PREFACE, b"\0\0\0\x01\0\0\0\0\x01"].concat();
    let continuation = [&b"\0\x40\0\x09\0\0\0\0\x01"[..], &[0x83; 1 << 14]].concat();
    let block = |frames| [&start[..], &continuation.repeat(frames)].concat();
    assert_eq!(rewritten(&block(1023), 1 << 14), PREFACE);
    assert!(rewritten(&block(1024), 1 << 14) == block(1024));
}
