//! Finds the header blocks in the bytes that a client sends (RFC 9113, sections 6.2 and 6.10).
//!
//! At anything that breaks the protocol we stop looking and pass the rest unchanged, so that h2
//! reports the error just as it would without us.

use std::{io, mem};

use bytes::{BufMut, BytesMut};
use tokio_util::codec::Decoder;

use super::hpack::DynamicTable;
use crate::proxy::grpc::MAX_HEADER_LIST;

/// The length of the fixed text with which a client begins.
const PREFACE_LENGTH: usize = 24;
const HEADER_LENGTH: usize = 9;
const PRIORITY_LENGTH: usize = 5;

/// HTTP/2's default limit, which we never raise.
const LARGEST_FRAME: usize = 1 << 14;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;

const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// Turns a client's bytes into the bytes that h2 is to read.
pub struct AuthorityRewriter {
    /// The frames of a header block whose last frame has not arrived yet.
    held: BytesMut,
    /// How many of the next bytes pass unread. After a protocol error, all of them do.
    passing: usize,
    table: DynamicTable,
}

impl Default for AuthorityRewriter {
    fn default() -> Self {
        Self {
            held: BytesMut::new(),
            passing: PREFACE_LENGTH,
            table: DynamicTable::default(),
        }
    }
}

impl Decoder for AuthorityRewriter {
    type Item = BytesMut;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        while self.passing == 0 {
            let Some(frame) = FrameHeader::read(input) else {
                return Ok(None);
            };
            let size = HEADER_LENGTH + frame.length;
            let is_in_order = match FrameHeader::read(&self.held) {
                Some(first) => frame.kind == CONTINUATION && frame.stream == first.stream,
                None if frame.kind == HEADERS => true,
                None => {
                    self.passing = size;
                    break;
                }
            };
            let is_too_large =
                frame.length > LARGEST_FRAME || self.held.len() + size > MAX_HEADER_LIST as usize;
            if !is_in_order || is_too_large {
                self.passing = usize::MAX;
                return Ok(Some(mem::take(&mut self.held)));
            }
            if input.len() < size {
                return Ok(None);
            }
            self.held.extend_from_slice(&input.split_to(size));
            if frame.flags & END_HEADERS != 0 {
                if self.rewrite_held().is_none() {
                    self.passing = usize::MAX;
                }
                return Ok(Some(mem::take(&mut self.held)));
            }
        }
        let length = self.passing.min(input.len());
        self.passing -= length;
        Ok((length > 0).then(|| input.split_to(length)))
    }
}

impl AuthorityRewriter {
    /// Rewrites the complete block in `held`, if it needs that. `None` if it is malformed.
    fn rewrite_held(&mut self) -> Option<()> {
        let first = FrameHeader::read(&self.held)?;
        let (mut payload, mut rest) = self.held[HEADER_LENGTH..].split_at_checked(first.length)?;
        if first.flags & PADDED != 0 {
            let (padding, padded) = payload.split_first()?;
            payload = &padded[..padded.len().checked_sub((*padding).into())?];
        }
        let has_priority = first.flags & PRIORITY != 0;
        let priority = payload.split_off(..if has_priority { PRIORITY_LENGTH } else { 0 })?;
        let mut block = payload.to_vec();
        while let Some(frame) = FrameHeader::read(rest) {
            block.extend(&rest.split_off(..HEADER_LENGTH + frame.length)?[HEADER_LENGTH..]);
        }
        let rewritten = self.table.rewrite(&block)?;
        if rewritten != block {
            self.held = split_into_frames(&first, &[priority, &rewritten].concat());
        }
        Some(())
    }
}

/// Drops any padding. That is safe, since a HEADERS frame counts against no flow-control window.
fn split_into_frames(first: &FrameHeader, payload: &[u8]) -> BytesMut {
    let mut frames = BytesMut::new();
    let (mut kind, mut flags) = (HEADERS, first.flags & !(PADDED | END_HEADERS));
    let mut fragments = payload.chunks(LARGEST_FRAME).peekable();
    while let Some(fragment) = fragments.next() {
        if fragments.peek().is_none() {
            flags |= END_HEADERS;
        }
        frames.put_uint(fragment.len() as u64, 3);
        frames.put_slice(&[kind, flags]);
        frames.put_slice(&first.stream);
        frames.put_slice(fragment);
        (kind, flags) = (CONTINUATION, 0);
    }
    frames
}

/// The start of every frame (RFC 9113, section 4.1).
struct FrameHeader {
    length: usize,
    kind: u8,
    flags: u8,
    stream: [u8; 4],
}

impl FrameHeader {
    fn read(bytes: &[u8]) -> Option<Self> {
        let &[high, middle, low, kind, flags, stream @ ..] =
            bytes.first_chunk::<HEADER_LENGTH>()?;
        Some(Self {
            length: usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low),
            kind,
            flags,
            stream,
        })
    }
}
