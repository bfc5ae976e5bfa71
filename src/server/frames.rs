//! Follows a stream of frames that each begin with a header of `N` bytes. It holds no payload.

#[derive(Debug)]
pub struct Frames<const N: usize> {
    header: [u8; N],
    filled: usize,
    /// What is left of the payload.
    left: usize,
}

impl<const N: usize> Frames<N> {
    /// The first begins after `preface` bytes.
    pub fn new(preface: usize) -> Self {
        Self { header: [0; N], filled: 0, left: preface }
    }

    /// Takes bytes up to the end of a frame at most, and returns how many. `payload_length` is called once
    /// for each header.
    pub fn take(&mut self, bytes: &[u8], payload_length: impl FnOnce([u8; N]) -> usize) -> usize {
        let mut taken = 0;
        if self.left == 0 {
            taken = (N - self.filled).min(bytes.len());
            self.header[self.filled..][..taken].copy_from_slice(&bytes[..taken]);
            self.filled += taken;
            if self.filled == N {
                (self.left, self.filled) = (payload_length(self.header), 0);
            }
        }
        let payload = self.left.min(bytes.len() - taken);
        self.left -= payload;
        taken + payload
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_is_seen_once_and_no_piece_spans_two_frames() {
        let stream = [9, 9, 9, b'a', 2, 7, 7, b'b', 0, b'c', 1, 7];
        for step in 1..=stream.len() {
            let (mut frames, mut names, mut ends) = (Frames::new(3), Vec::new(), vec![0]);
            for mut piece in stream.chunks(step) {
                while !piece.is_empty() {
                    let taken = frames.take(piece, |[name, length]| {
                        names.push(name);
                        length.into()
                    });
                    ends.push(ends[ends.len() - 1] + taken);
                    piece = &piece[taken..];
                }
            }
            assert!(
                names == b"abc" && [3, 7, 9, 12].iter().all(|end| ends.contains(end)),
                "{step}: {ends:?}"
            );
        }
    }
}
