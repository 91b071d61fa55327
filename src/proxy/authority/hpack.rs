//! Replaces the value of `:authority` in a header block (RFC 7541), without decoding the rest.
//!
//! The new value is as long as the old, so h2's dynamic table evicts just as the client's does, and
//! the client's later references to the entry find the new value.

use std::collections::VecDeque;

use httlib_huffman::DecoderSpeed;
use http::uri::Authority;

const NAME: &[u8] = b":authority";
const NAME_IN_HUFFMAN: &[u8] = b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f";
const STATIC_INDEX: usize = 1;
const FIRST_DYNAMIC_INDEX: usize = 62;

/// We decode no longer value. This is far longer than any socket's path, however it is encoded.
const LONGEST_VALUE: usize = 4096;

/// The table has 4,096 bytes, and an entry takes at least 32.
const MOST_ENTRIES: usize = 128;

/// For each entry of the dynamic table, newest first, whether it is an `:authority`. Evictions need
/// no tracking, since they change no other entry's index.
#[derive(Default)]
pub struct DynamicTable(VecDeque<bool>);

impl DynamicTable {
    /// Returns the block with an authority that h2 accepts, or `None` if the block is malformed.
    /// It must be given every block of a connection, in order.
    pub fn rewrite(&mut self, block: &[u8]) -> Option<Vec<u8>> {
        let (mut rest, mut rewritten, mut copied) = (block, Vec::new(), 0);
        while let Some(first) = rest.first() {
            // The first bits say what kind of field this is (section 6).
            let (is_literal, prefix_bits, enters_table) = match first {
                0x80.. => (false, 7, false),
                0x40..0x80 => (true, 6, true),
                // Not a field, but a new size for the table.
                0x20..0x40 => (false, 5, false),
                _ => (true, 4, false),
            };
            let index = read_integer(&mut rest, prefix_bits)?;
            if !is_literal {
                continue;
            }
            let is_authority = match index {
                0 => matches!(
                    StringLiteral::read(&mut rest)?,
                    StringLiteral::Plain(NAME) | StringLiteral::Huffman(NAME_IN_HUFFMAN)
                ),
                1..FIRST_DYNAMIC_INDEX => index == STATIC_INDEX,
                _ => self.0.get(index - FIRST_DYNAMIC_INDEX) == Some(&true),
            };
            if enters_table {
                self.0.push_front(is_authority);
                self.0.truncate(MOST_ENTRIES);
            }
            let start = block.len() - rest.len();
            let value = StringLiteral::read(&mut rest)?;
            let end = block.len() - rest.len();
            if is_authority
                && end - start <= LONGEST_VALUE
                && let value = value.decode()?
                && Authority::try_from(&value[..]).is_err()
            {
                rewritten.extend(&block[copied..start]);
                write_length(value.len(), &mut rewritten);
                rewritten.extend(value.into_iter().map(host_name_byte));
                copied = end;
            }
        }
        rewritten.extend(&block[copied..]);
        Some(rewritten)
    }
}

fn host_name_byte(byte: u8) -> u8 {
    match byte.is_ascii_alphanumeric() || byte == b'.' {
        true => byte,
        false => b'-',
    }
}

/// A header's name or value as it was sent (section 5.2).
enum StringLiteral<'a> {
    Plain(&'a [u8]),
    Huffman(&'a [u8]),
}

impl<'a> StringLiteral<'a> {
    fn read(rest: &mut &'a [u8]) -> Option<Self> {
        let is_huffman = rest.first()? & 0x80 != 0;
        let length = read_integer(rest, 7)?;
        let kind = if is_huffman {
            Self::Huffman
        } else {
            Self::Plain
        };
        rest.split_off(..length).map(kind)
    }

    fn decode(self) -> Option<Vec<u8>> {
        match self {
            Self::Plain(bytes) => Some(bytes.to_vec()),
            Self::Huffman(bytes) => {
                let mut plain = Vec::new();
                httlib_huffman::decode(bytes, &mut plain, DecoderSpeed::OneBit).ok()?;
                Some(plain)
            }
        }
    }
}

/// An integer begins in the low bits of a byte. If they are all ones, the remainder follows in the
/// same form as a length in protobuf (section 5.1).
fn read_integer(rest: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let all_ones = (1 << prefix_bits) - 1;
    match usize::from(*rest.split_off_first()?) & all_ones {
        small if small < all_ones => Some(small),
        _ => all_ones.checked_add(prost::decode_length_delimiter(rest).ok()?),
    }
}

/// Begins a string literal that is not Huffman-coded.
fn write_length(length: usize, block: &mut Vec<u8>) {
    const ALL_ONES: usize = 0x7f;
    block.push(length.min(ALL_ONES) as u8);
    if let Some(remainder) = length.checked_sub(ALL_ONES) {
        // This fails only for want of room, and a Vec grows.
        let _ = prost::encode_length_delimiter(remainder, block);
    }
}
