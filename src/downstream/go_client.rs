//! Tells Go's HTTP/2 client from other clients by the settings with which it opens a connection.
//!
//! Go handles a GOAWAY without an error. Some other clients, such as the JDK's, fail their open requests and watches.
//! The `User-Agent` header cannot tell them apart, because every controller sets its own.

/// Gathers the first bytes of a connection: the preface, and the SETTINGS frame that has to follow it.
#[derive(Default)]
pub struct GoDetector(Vec<u8>);

impl GoDetector {
    /// Takes the next bytes from the client. Returns whether the client is Go's, or `None` if that is not known yet.
    pub fn read(&mut self, bytes: &[u8]) -> Option<bool> {
        self.0.extend_from_slice(&bytes[..bytes.len().min(MAX_OPENING - self.0.len())]);
        let (&[a, b, c, ..], rest) = self.0.get(PREFACE..)?.split_first_chunk::<FRAME_HEADER>()?;
        match rest.get(..u32::from_be_bytes([0, a, b, c]) as usize) {
            Some(settings) => Some(settings.as_chunks().0.contains(&GO_STREAM_WINDOW)),
            None => (self.0.len() == MAX_OPENING).then_some(false),
        }
    }
}

const PREFACE: usize = 24;
const FRAME_HEADER: usize = 9;
/// Go sends five settings at most, of six bytes each.
const MAX_OPENING: usize = PREFACE + FRAME_HEADER + 16 * 6;
/// The encoding of a `SETTINGS_INITIAL_WINDOW_SIZE` of 4 MiB. client-go does not let its users change this value.
const GO_STREAM_WINDOW: [u8; 6] = [0, 4, 0, 0x40, 0, 0];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::frame;

    #[test]
    fn only_the_stream_window_of_go_counts_however_the_bytes_are_split() {
        let setting = |id: u16, value: u32| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat();
        for (settings, expected) in [
            ([setting(2, 0), setting(4, 4 << 20), setting(6, 10 << 20)].concat(), true),
            ([setting(2, 0), setting(4, 16 << 20)].concat(), false),
            (setting(6, 4 << 20), false),
            (Vec::new(), false),
            (setting(4, 4 << 20).repeat(100), false),
        ] {
            let bytes = [vec![0; PREFACE], frame(4, 0, 0, &settings), frame(8, 0, 0, &[0; 4])].concat();
            for step in 1..=bytes.len() {
                let mut detector = GoDetector::default();
                assert_eq!(
                    bytes.chunks(step).find_map(|chunk| detector.read(chunk)),
                    Some(expected),
                    "{step}"
                );
            }
        }
    }
}
