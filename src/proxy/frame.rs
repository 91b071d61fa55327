//! The head of an HTTP/2 frame (RFC 9113, section 4.1).

/// The length of the text with which a client begins.
pub const PREFACE: usize = 24;
pub const HEADER_LENGTH: usize = 9;

#[derive(Clone, Copy)]
pub struct FrameHeader {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: [u8; 4],
}

impl FrameHeader {
    pub fn read(bytes: &[u8]) -> Option<Self> {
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

/// Whether these are whole frames, all about the connection itself and none about a call.
pub fn are_housekeeping(mut frames: &[u8]) -> bool {
    while let Some(head) = FrameHeader::read(frames).filter(|it| it.stream == [0; 4]) {
        match frames.get(HEADER_LENGTH + head.length..) {
            Some(rest) => frames = rest,
            None => return false,
        }
    }
    frames.is_empty()
}
