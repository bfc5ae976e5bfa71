//! Compression of watch-lists, which apiservers apply from 1.37. The response is a series of gzip members.

use std::cell::RefCell;

use bytes::Bytes;
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

use crate::io::Broken;

/// Inflates a response that arrives in arbitrary chunks.
#[derive(Default)]
pub struct Inflater {
    input: Bytes,
    /// It is present only within a member, so that a quiet watch holds no window.
    member: Option<Decompress>,
}

impl Inflater {
    /// `read` must have returned `None` since the last call.
    pub fn feed(&mut self, input: Bytes) {
        self.input = input;
    }

    /// Returns at most 32 KiB, however well the input is compressed, or `None` if it needs more input.
    pub fn read(&mut self) -> Result<Option<Bytes>, Broken> {
        while self.member.is_some() || !self.input.is_empty() {
            let member = self.member.get_or_insert_with(|| Decompress::new_gzip(WINDOW_BITS));
            let (mut output, before) = (Vec::with_capacity(MAX_OUTPUT), member.total_in());
            let status =
                member.decompress_vec(&self.input, &mut output, FlushDecompress::None).map_err(|_| Broken)?;
            let consumed = (member.total_in() - before) as usize;
            self.input = self.input.slice(consumed..);
            if status == Status::StreamEnd {
                self.member = None;
            }
            if !output.is_empty() {
                output.shrink_to_fit();
                return Ok(Some(output.into()));
            } else if consumed == 0 && status != Status::StreamEnd {
                break;
            }
        }
        Ok(None)
    }

    pub fn is_between_members(&self) -> bool {
        self.member.is_none()
    }
}

/// Compresses `input` into one whole member. The compressor takes 300 KiB, so each worker has one for all its watches.
pub fn compress_member(input: &[u8]) -> Vec<u8> {
    thread_local! {
        static COMPRESSOR: RefCell<Compress> = RefCell::new(Compress::new_gzip(Compression::fast(), WINDOW_BITS));
    }
    COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.reset();
        // The fast level can take nine bits for a byte.
        let mut output = Vec::with_capacity(input.len() + input.len() / 4 + 128);
        // Without the sync flush, Go's reader would hold the last events back until the next member's header came.
        // Neither call can fail on a compressor that has just been reset and has room for all its output.
        let _ = compressor.compress_vec(input, &mut output, FlushCompress::Sync);
        let _ = compressor.compress_vec(&[], &mut output, FlushCompress::Finish);
        output.shrink_to_fit();
        output
    })
}

const WINDOW_BITS: u8 = 15;
const MAX_OUTPUT: usize = 32 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_read_back_however_they_are_split() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = [vec![b'a'; 300_000], b"b".to_vec(), (0..200_000).map(|_| random.u8(..)).collect()];
        let compressed: Vec<u8> = parts.iter().flat_map(|part| compress_member(part)).collect();
        for step in [7, 4096, usize::MAX] {
            let (mut inflater, mut inflated) = (Inflater::default(), Vec::new());
            for chunk in compressed.chunks(step) {
                inflater.feed(Bytes::copy_from_slice(chunk));
                while let Some(bytes) = inflater.read().unwrap() {
                    assert!(bytes.len() <= MAX_OUTPUT);
                    inflated.extend_from_slice(&bytes);
                }
            }
            assert!(inflated == parts.concat() && inflater.is_between_members(), "step {step}");
        }
    }

    #[test]
    fn bytes_that_are_not_gzip_break_the_stream() {
        let mut inflater = Inflater::default();
        inflater.feed(Bytes::from_static(b"{}\n"));
        assert!(inflater.read().is_err());
    }
}
