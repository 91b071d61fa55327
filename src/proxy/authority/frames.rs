//! Finds the header blocks in the bytes that a client sends (RFC 9113, sections 6.2 and 6.10).
//!
//! At anything that breaks the protocol we stop looking and pass the rest, so that h2 is the judge.

use bytes::{BufMut, BytesMut};

use super::hpack::DynamicTable;
use crate::proxy::frame::{FrameHeader, HEADER_LENGTH, PREFACE};
use crate::proxy::grpc::MAX_HEADER_LIST;

/// We never announce a larger one.
const LARGEST_FRAME: usize = 1 << 14;
const LARGEST_BLOCK: usize = MAX_HEADER_LIST as usize;

const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;

const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
const PRIORITY_LENGTH: usize = 5;

pub struct AuthorityRewriter {
    /// The frames of a header block, or the start of a frame, kept until the rest has come.
    held: Vec<u8>,
    /// Where in `held` the last frame begins.
    last: usize,
    /// How many of the next bytes pass unread.
    passing: u64,
    table: DynamicTable,
}

impl Default for AuthorityRewriter {
    fn default() -> Self {
        Self {
            held: Vec::new(),
            last: 0,
            passing: PREFACE as u64,
            table: DynamicTable::default(),
        }
    }
}

impl AuthorityRewriter {
    /// Takes the next bytes from the client, and adds to `output` all that can be passed on so far.
    pub fn feed(&mut self, mut input: &[u8], output: &mut BytesMut) {
        while !input.is_empty() {
            if self.passing > 0 {
                let passing = usize::try_from(self.passing).unwrap_or(usize::MAX);
                let passed = take(&mut input, passing);
                self.passing -= passed.len() as u64;
                output.put_slice(passed);
                continue;
            }
            let length = FrameHeader::read(&self.held[self.last..]).map_or(0, |it| it.length);
            let missing = self.last + HEADER_LENGTH + length - self.held.len();
            self.held.extend(take(&mut input, missing));
            if let Some(head) = FrameHeader::read(&self.held[self.last..]) {
                self.consider(head, output);
            }
        }
    }

    /// `head` is that of the last frame, which may not be whole yet.
    fn consider(&mut self, head: FrameHeader, output: &mut BytesMut) {
        let end = self.last + HEADER_LENGTH + head.length;
        let belongs = match self.last {
            0 if head.kind != HEADERS => return self.release(head.length as u64, output),
            0 => true,
            _ => {
                head.kind == CONTINUATION
                    && FrameHeader::read(&self.held).is_some_and(|it| it.stream == head.stream)
            }
        };
        if !belongs || head.length > LARGEST_FRAME || end > LARGEST_BLOCK {
            return self.release(u64::MAX, output);
        }
        if self.held.len() < end {
            return;
        }
        if head.flags & END_HEADERS == 0 {
            self.last = end;
            return;
        }
        let passing = if self.rewrite().is_some() {
            0
        } else {
            u64::MAX
        };
        self.release(passing, output);
    }

    fn release(&mut self, passing: u64, output: &mut BytesMut) {
        output.put_slice(&self.held);
        self.held.clear();
        self.held.shrink_to(LARGEST_FRAME);
        (self.last, self.passing) = (0, passing);
    }

    /// Rewrites the whole block in `held` if it needs that. `None` if it is malformed.
    fn rewrite(&mut self) -> Option<()> {
        let first = FrameHeader::read(&self.held)?;
        let (mut payload, mut rest) = self.held[HEADER_LENGTH..].split_at_checked(first.length)?;
        if first.flags & PADDED != 0 {
            let (padding, padded) = payload.split_first()?;
            payload = &padded[..padded.len().checked_sub((*padding).into())?];
        }
        let has_priority = first.flags & PRIORITY != 0;
        let (priority, fragment) =
            payload.split_at_checked(if has_priority { PRIORITY_LENGTH } else { 0 })?;
        let mut block = std::borrow::Cow::Borrowed(fragment);
        while let Some(head) = FrameHeader::read(rest) {
            let (fragment, next) = rest[HEADER_LENGTH..].split_at_checked(head.length)?;
            block.to_mut().extend(fragment);
            rest = next;
        }
        if let Some(rewritten) = self.table.rewrite(&block).ok()? {
            self.held = in_frames(first, &[priority, &rewritten].concat());
        }
        Some(())
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    taken
}

/// Padding is dropped. On a HEADERS frame it counts against no window.
fn in_frames(first: FrameHeader, payload: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    let (mut kind, mut flags) = (HEADERS, first.flags & !(PADDED | END_HEADERS));
    let mut fragments = payload.chunks(LARGEST_FRAME).peekable();
    while let Some(fragment) = fragments.next() {
        let end = if fragments.peek().is_none() {
            END_HEADERS
        } else {
            0
        };
        frames.put_uint(fragment.len() as u64, 3);
        frames.extend([kind, flags | end]);
        frames.extend(first.stream);
        frames.extend(fragment);
        (kind, flags) = (CONTINUATION, 0);
    }
    frames
}
