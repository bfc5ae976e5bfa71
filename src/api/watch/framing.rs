//! Finds where events end in a stream that arrives in arbitrary pieces. It holds no bytes.

use super::Encoding;

#[derive(Clone, Debug)]
pub struct Framer(State);

#[derive(Clone, Debug)]
enum State {
    /// client-go splits on JSON values, so a server need not put each on a line.
    Json { depth: u32, in_string: bool, escaped: bool },
    /// `prefix` counts the length's four bytes seen so far.
    Protobuf { prefix: u8, remaining: u32 },
}

/// What the front of a piece turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// An event ends after this many bytes.
    Event(usize),
    /// This many bytes are white space between events.
    Filler(usize),
    /// All of it belongs to an event that goes on.
    Partial,
    /// It cannot be the start of an event.
    Malformed,
}

impl Framer {
    pub fn new(encoding: Encoding) -> Self {
        Self(match encoding {
            Encoding::Json => State::Json { depth: 0, in_string: false, escaped: false },
            Encoding::Protobuf => State::Protobuf { prefix: 0, remaining: 0 },
        })
    }

    /// Reads up to the first boundary in `piece`. What follows it goes into the next call.
    pub fn advance(&mut self, piece: &[u8]) -> Boundary {
        match &mut self.0 {
            State::Json { depth, in_string, escaped } => json(depth, in_string, escaped, piece),
            State::Protobuf { prefix, remaining } => protobuf(prefix, remaining, piece),
        }
    }
}

fn json(depth: &mut u32, in_string: &mut bool, escaped: &mut bool, piece: &[u8]) -> Boundary {
    if *depth == 0 {
        match piece.first() {
            None | Some(b'{') => {}
            Some(byte) if byte.is_ascii_whitespace() => {
                return Boundary::Filler(piece.len() - piece.trim_ascii_start().len());
            }
            Some(_) => return Boundary::Malformed,
        }
    }
    for (at, byte) in piece.iter().enumerate() {
        match byte {
            _ if *escaped => *escaped = false,
            b'"' => *in_string = !*in_string,
            b'\\' if *in_string => *escaped = true,
            _ if *in_string => {}
            b'{' => *depth = depth.saturating_add(1),
            b'}' => {
                *depth -= 1;
                if *depth == 0 {
                    return Boundary::Event(at + 1 + usize::from(piece.get(at + 1) == Some(&b'\n')));
                }
            }
            _ => {}
        }
    }
    Boundary::Partial
}

fn protobuf(prefix: &mut u8, remaining: &mut u32, piece: &[u8]) -> Boundary {
    let mut used = 0;
    while *prefix < 4 {
        let Some(byte) = piece.get(used) else { return Boundary::Partial };
        *remaining = *remaining << 8 | u32::from(*byte);
        *prefix += 1;
        used += 1;
    }
    let available = piece.len() - used;
    if available < *remaining as usize {
        *remaining -= available as u32;
        return Boundary::Partial;
    }
    *prefix = 0;
    Boundary::Event(used + std::mem::take(remaining) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offsets at which events end when `stream` arrives `step` bytes at a time.
    fn ends(encoding: Encoding, stream: &[u8], step: usize) -> Vec<usize> {
        let (mut framer, mut offset, mut ends) = (Framer::new(encoding), 0, Vec::new());
        for mut piece in stream.chunks(step) {
            while !piece.is_empty() {
                let used = match framer.advance(piece) {
                    Boundary::Event(n) => {
                        ends.push(offset + n);
                        n
                    }
                    Boundary::Filler(n) => n,
                    Boundary::Partial => piece.len(),
                    Boundary::Malformed => panic!("malformed at {offset}"),
                };
                offset += used;
                piece = &piece[used..];
            }
        }
        ends
    }

    #[test]
    fn json_events_end_at_the_same_place_however_they_are_split() {
        let stream = br#"{"a":"}\"\\"}{"b":{"c":"{"}} {}"#;
        for step in 1..=stream.len() {
            assert_eq!(ends(Encoding::Json, stream, step), [13, 28, 31], "step {step}");
        }
    }

    #[test]
    fn protobuf_events_end_at_the_same_place_however_they_are_split() {
        let stream = [&[0, 0, 1, 2][..], &[7; 258], &[0, 0, 0, 0], &[0, 0, 0, 1, 9]].concat();
        for step in 1..=stream.len() {
            assert_eq!(ends(Encoding::Protobuf, &stream, step), [262, 266, 271], "step {step}");
        }
    }

    #[test]
    fn the_newline_after_a_json_event_is_part_of_it() {
        assert_eq!(Framer::new(Encoding::Json).advance(b"{}\n{"), Boundary::Event(3));
        assert_eq!(Framer::new(Encoding::Json).advance(b"<html>"), Boundary::Malformed);
    }
}
