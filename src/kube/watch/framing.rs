//! Finds where events end in a stream that arrives in arbitrary chunks. It buffers no bytes.

use wide::u8x64;

use super::event::Encoding;

#[derive(Clone, Debug)]
pub struct Framer(State);

#[derive(Clone, Debug)]
enum State {
    /// The state for JSON. client-go splits the stream into JSON values, so a server need not put each event
    /// on a line.
    Json { depth: u64, in_string: bool, escaped: bool },
    /// The state for protobuf. `prefix` counts how many of the length prefix's four bytes have been read.
    Protobuf { prefix: u8, remaining: u32 },
}

/// What the framer found at the start of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// An event ends after this many bytes.
    Event(usize),
    /// This many bytes are white space between events.
    Filler(usize),
    /// The whole chunk belongs to an event that has not ended yet.
    Partial,
    /// The chunk cannot be the start of an event.
    Malformed,
}

impl Framer {
    pub fn new(encoding: Encoding) -> Self {
        Self(match encoding {
            Encoding::Json => State::Json { depth: 0, in_string: false, escaped: false },
            Encoding::Protobuf => State::Protobuf { prefix: 0, remaining: 0 },
        })
    }

    /// Reads up to the first boundary in `chunk`. The caller passes the rest of the chunk to the next call.
    pub fn advance(&mut self, chunk: &[u8]) -> Boundary {
        match &mut self.0 {
            State::Json { depth, in_string, escaped } => json(depth, in_string, escaped, chunk),
            State::Protobuf { prefix, remaining } => protobuf(prefix, remaining, chunk),
        }
    }
}

fn json(depth: &mut u64, in_string: &mut bool, escaped: &mut bool, chunk: &[u8]) -> Boundary {
    if *depth == 0 {
        match chunk.first() {
            None | Some(b'{') => {}
            Some(byte) if byte.is_ascii_whitespace() => {
                return Boundary::Filler(chunk.len() - chunk.trim_ascii_start().len());
            }
            Some(_) => return Boundary::Malformed,
        }
    }
    let (blocks, rest) = chunk.as_chunks::<BLOCK>();
    let mut padded = [b' '; BLOCK];
    padded[..rest.len()].copy_from_slice(rest);
    for (index, block) in blocks.iter().chain([&padded]).enumerate() {
        // In each of these masks, bit n stands for byte n of the block.
        let [quotes, backslashes, opening, closing] = find(block, *b"\"\\{}");
        let length = if index < blocks.len() { BLOCK } else { rest.len() };
        let literal = escapes(backslashes, escaped, length);
        let strings = between(quotes & !literal) ^ if *in_string { u64::MAX } else { 0 };
        *in_string = strings >> (BLOCK - 1) == 1;
        let mut braces = (opening | closing) & !(strings | literal);
        while braces != 0 {
            let at = braces.trailing_zeros() as usize;
            braces &= braces - 1;
            *depth = *depth + 2 * (opening >> at & 1) - 1;
            if *depth == 0 {
                (*in_string, *escaped) = (false, false);
                let end = index * BLOCK + at + 1;
                return Boundary::Event(end + usize::from(chunk.get(end) == Some(&b'\n')));
            }
        }
    }
    Boundary::Partial
}

/// JSON is scanned this many bytes at a time. Scanning it byte by byte would cost more than encrypting it twice.
const BLOCK: usize = 64;

fn find<const N: usize>(block: &[u8; BLOCK], wanted: [u8; N]) -> [u64; N] {
    wanted.map(|byte| u8x64::from_array(*block).simd_eq(u8x64::splat(byte)).to_bitmask())
}

/// Returns a mask of the bytes that a backslash escapes. On entry, `carry` says whether the block's first
/// byte is escaped. On return, it says whether the byte after the first `length` bytes is.
fn escapes(mut backslashes: u64, carry: &mut bool, length: usize) -> u64 {
    let mut literal = u128::from(*carry);
    while backslashes != 0 {
        let lowest = backslashes & backslashes.wrapping_neg();
        literal |= (u128::from(lowest) & !literal) << 1;
        backslashes ^= lowest;
    }
    *carry = literal >> length & 1 == 1;
    literal as u64
}

/// Returns a mask that is set from the first bit of `marks` up to the second, from the third up to the
/// fourth, and so on. Given the quotes, it marks the bytes that are inside strings.
fn between(marks: u64) -> u64 {
    [1, 2, 4, 8, 16, 32].iter().fold(marks, |parity, shift| parity ^ parity << shift)
}

fn protobuf(prefix: &mut u8, remaining: &mut u32, chunk: &[u8]) -> Boundary {
    let mut used = 0;
    while *prefix < 4 {
        let Some(byte) = chunk.get(used) else { return Boundary::Partial };
        *remaining = *remaining << 8 | u32::from(*byte);
        *prefix += 1;
        used += 1;
    }
    let available = chunk.len() - used;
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

    /// Returns the offsets at which events end when `stream` arrives `step` bytes at a time.
    fn ends(encoding: Encoding, stream: &[u8], step: usize) -> Vec<usize> {
        let (mut framer, mut offset, mut ends) = (Framer::new(encoding), 0, Vec::new());
        for mut chunk in stream.chunks(step) {
            while !chunk.is_empty() {
                let used = match framer.advance(chunk) {
                    Boundary::Event(n) => {
                        ends.push(offset + n);
                        n
                    }
                    Boundary::Filler(n) => n,
                    Boundary::Partial => chunk.len(),
                    Boundary::Malformed => panic!("malformed at {offset}"),
                };
                offset += used;
                chunk = &chunk[used..];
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
    fn escapes_and_braces_count_alike_wherever_a_block_ends() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let mut text = || -> String {
                (0..random.usize(..150)).map(|_| random.choice(['{', '}', '"', '\\', 'a']).unwrap()).collect()
            };
            let events = [(); 3].map(|()| serde_json::json!({text(): {text(): [text(), {}]}}).to_string());
            let expected: Vec<_> = (1..=3).map(|count| events[..count].concat().len()).collect();
            for step in [1, 63, 64, 65, 128, 10_000] {
                assert_eq!(
                    ends(Encoding::Json, events.concat().as_bytes(), step),
                    expected,
                    "{events:?} by {step}"
                );
            }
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
