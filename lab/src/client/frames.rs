//! Sends and reads raw HTTP/2 frames, for the cases that a library would refuse to send or would hide.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Dial, Stream};

pub struct Frames(pub Stream);

#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frames {
    /// Sends the preface and empty settings.
    pub async fn connect(dial: &Dial) -> Self {
        let mut frames = Self(dial.connect().await.unwrap());
        frames.0.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
        frames.send(&[Frame::new(Frame::SETTINGS, 0, 0, &[])]).await;
        frames
    }

    /// Sends the frames. Returns false if the connection is closed.
    pub async fn send(&mut self, frames: &[Frame]) -> bool {
        let bytes: Vec<u8> = frames.iter().flat_map(Frame::encode).collect();
        self.0.write_all(&bytes).await.is_ok() && self.0.flush().await.is_ok()
    }

    /// Reads the next frame. Returns `None` if the connection is closed.
    pub async fn next(&mut self) -> Option<Frame> {
        Frame::read(&mut self.0).await
    }
}

impl Frame {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RESET: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const CONTINUATION: u8 = 9;

    pub fn new(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Self {
        Self { kind, flags, stream, payload: payload.into() }
    }

    /// Builds a HEADERS frame. Each field is encoded as a literal, has to be under 127 bytes, and is not validated.
    pub fn request(
        stream: u32,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        ends_stream: bool,
    ) -> Self {
        let pseudo = [(":method", method), (":scheme", "https"), (":authority", "a"), (":path", path)];
        let literal = |(name, value): &(&str, &str)| {
            [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
        };
        Self {
            kind: Self::HEADERS,
            flags: 4 | u8::from(ends_stream),
            stream,
            payload: pseudo.iter().chain(headers).flat_map(literal).collect(),
        }
    }

    /// Returns the payload's 32-bit word at `index`. In a GOAWAY, word 0 is the last stream ID and word 1 the
    /// error code.
    pub fn word(&self, index: usize) -> u32 {
        u32::from_be_bytes(self.payload[4 * index..][..4].try_into().unwrap())
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [&length[1..], &[self.kind, self.flags], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    pub async fn read(from: &mut (impl AsyncReadExt + Unpin)) -> Option<Self> {
        let mut head = [0; 9];
        crate::promptly("a frame", from.read_exact(&mut head)).await.ok()?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        from.read_exact(&mut payload).await.ok()?;
        Some(Self {
            kind: head[3],
            flags: head[4],
            stream: u32::from_be_bytes(head[5..].try_into().unwrap()),
            payload,
        })
    }
}
