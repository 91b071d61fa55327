//! Replaces the value of `:authority` in a header block (RFC 7541), without decoding the rest.
//!
//! The new value is as long as the old, so h2's table evicts just as the client's does, and the
//! client's later references to the entry find the mended value.

use std::collections::VecDeque;

use httlib_huffman::DecoderSpeed;
use http::uri::Authority;

const NAME: &[u8] = b":authority";
const NAME_IN_HUFFMAN: &[u8] = b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f";
const STATIC_INDEX: usize = 1;
const FIRST_DYNAMIC_INDEX: usize = 62;

/// Far longer than any socket's path, however it is encoded.
const LONGEST: usize = 4096;

/// The table has 4,096 bytes, and an entry takes at least 32.
const MOST_ENTRIES: usize = 128;

/// For each entry of the dynamic table, newest first, whether it is an `:authority`. Evictions need
/// no tracking, since they change no other entry's index.
#[derive(Default)]
pub struct DynamicTable(VecDeque<bool>);

pub struct Malformed;

struct StringLiteral<'a> {
    bytes: &'a [u8],
    is_huffman: bool,
}

impl DynamicTable {
    /// Must see every block of a connection, in order. `None` if this one needs no change.
    pub fn rewrite(&mut self, block: &[u8]) -> Result<Option<Vec<u8>>, Malformed> {
        let (mut rest, mut rewritten, mut copied) = (block, Vec::new(), 0);
        while let Some(first) = rest.first() {
            let (is_literal, prefix, is_kept) = match first {
                0x80.. => (false, 7, false),
                0x40..0x80 => (true, 6, true),
                // A new size for the table.
                0x20..0x40 => (false, 5, false),
                _ => (true, 4, false),
            };
            let index = integer(&mut rest, prefix)?;
            if !is_literal {
                continue;
            }
            let is_authority = match index {
                0 => StringLiteral::read(&mut rest)?.is_authority_name(),
                1..FIRST_DYNAMIC_INDEX => index == STATIC_INDEX,
                _ => self.0.get(index - FIRST_DYNAMIC_INDEX) == Some(&true),
            };
            if is_kept {
                self.0.push_front(is_authority);
                self.0.truncate(MOST_ENTRIES);
            }
            let start = block.len() - rest.len();
            let value = StringLiteral::read(&mut rest)?;
            if is_authority
                && value.bytes.len() <= LONGEST
                && let Some(value) = acceptable(value.decode()?)
            {
                rewritten.extend(&block[copied..start]);
                write_string(&value, &mut rewritten);
                copied = block.len() - rest.len();
            }
        }
        Ok((copied > 0).then(|| [&rewritten, &block[copied..]].concat()))
    }
}

/// `None` if h2 accepts it as it is.
fn acceptable(mut authority: Vec<u8>) -> Option<Vec<u8>> {
    if Authority::try_from(&authority[..]).is_ok() {
        return None;
    }
    for byte in &mut authority {
        if !byte.is_ascii_alphanumeric() && *byte != b'.' {
            *byte = b'-';
        }
    }
    Some(authority)
}

impl<'a> StringLiteral<'a> {
    fn read(rest: &mut &'a [u8]) -> Result<Self, Malformed> {
        let is_huffman = rest.first().is_some_and(|it| it & 0x80 != 0);
        let length = integer(rest, 7)?;
        let bytes = rest.split_off(..length).ok_or(Malformed)?;
        Ok(Self { bytes, is_huffman })
    }

    fn is_authority_name(&self) -> bool {
        self.bytes
            == if self.is_huffman {
                NAME_IN_HUFFMAN
            } else {
                NAME
            }
    }

    fn decode(&self) -> Result<Vec<u8>, Malformed> {
        if !self.is_huffman {
            return Ok(self.bytes.to_vec());
        }
        let mut plain = Vec::new();
        httlib_huffman::decode(self.bytes, &mut plain, DecoderSpeed::OneBit)
            .map_err(|_| Malformed)?;
        Ok(plain)
    }
}

/// Like h2, reads at most four bytes after the first.
fn integer(rest: &mut &[u8], prefix: u32) -> Result<usize, Malformed> {
    let mut next = || {
        rest.split_off_first()
            .map(|it| usize::from(*it))
            .ok_or(Malformed)
    };
    let full = (1 << prefix) - 1;
    let mut value = next()? & full;
    if value < full {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed)
}

fn write_string(text: &[u8], block: &mut Vec<u8>) {
    const FULL: usize = 0x7f;
    block.push(text.len().min(FULL) as u8);
    if let Some(mut more) = text.len().checked_sub(FULL) {
        while more > FULL {
            block.push(more as u8 | 0x80);
            more >>= 7;
        }
        block.push(more as u8);
    }
    block.extend(text);
}
