//! Tracks the frame boundaries in the byte stream of an HTTP/2 connection. It stores no payload.

#[derive(Debug)]
pub struct FrameScanner {
    header: [u8; 9],
    filled: usize,
    /// The number of payload bytes that remain in the current frame.
    left: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct FrameHeader {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

impl FrameHeader {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
}

impl FrameScanner {
    /// Creates a scanner for a client's frames, which begin after its 24-byte preface.
    pub fn for_client() -> Self {
        Self { left: 24, ..Self::for_server() }
    }

    pub fn for_server() -> Self {
        Self { header: [0; 9], filled: 0, left: 0 }
    }

    /// Consumes bytes, but not past the end of a frame. Returns how many it has consumed, and the frame's header if
    /// those bytes complete it.
    pub fn take(&mut self, bytes: &[u8]) -> (usize, Option<FrameHeader>) {
        let (mut taken, mut header) = (0, None);
        if self.left == 0 {
            taken = (self.header.len() - self.filled).min(bytes.len());
            self.header[self.filled..][..taken].copy_from_slice(&bytes[..taken]);
            self.filled += taken;
            if self.filled == self.header.len() {
                let [a, b, c, kind, flags, stream @ ..] = self.header;
                (self.left, self.filled) = (u32::from_be_bytes([0, a, b, c]) as usize, 0);
                header =
                    Some(FrameHeader { length: self.left, kind, flags, stream: u32::from_be_bytes(stream) });
            }
        }
        let payload = self.left.min(bytes.len() - taken);
        self.left -= payload;
        (taken + payload, header)
    }

    pub fn is_between_frames(&self) -> bool {
        self.left == 0 && self.filled == 0
    }
}

#[cfg(test)]
pub fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, stream], payload].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_is_seen_once_and_no_chunk_spans_two_frames() {
        let bytes = [vec![9; 24], frame(1, 0, 3, b"ab"), frame(4, 0, 0, b""), frame(0, 0, 5, b"c")].concat();
        for step in 1..=bytes.len() {
            let (mut frames, mut seen, mut ends, mut at) =
                (FrameScanner::for_client(), Vec::new(), Vec::new(), 0);
            for mut chunk in bytes.chunks(step) {
                while !chunk.is_empty() {
                    let (taken, header) = frames.take(chunk);
                    (chunk, at) = (&chunk[taken..], at + taken);
                    seen.extend(header.map(|header| (header.kind, header.stream)));
                    ends.extend(frames.is_between_frames().then_some(at));
                }
            }
            assert_eq!((seen, ends), (vec![(1, 3), (4, 0), (0, 5)], vec![24, 35, 44, 54]), "{step}");
        }
    }
}
