//! The small part of SPDY/3.1 that a kubelet needs. An apiserver speaks SPDY to a kubelet whichever protocol
//! the client chose.
//!
//! Stream headers are never decompressed: client-go opens its streams in a fixed order.

use std::collections::HashMap;
use std::sync::Arc;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, mpsc};

type Writer = Arc<Mutex<WriteHalf<TokioIo<Upgraded>>>>;

pub struct Stream {
    pub outgoing: Outgoing,
    incoming: mpsc::Receiver<Vec<u8>>,
}

#[derive(Clone)]
pub struct Outgoing {
    id: u32,
    writer: Writer,
}

/// Returns a channel that yields each stream that the peer opens, until the connection ends.
pub fn accept(connection: Upgraded) -> mpsc::UnboundedReceiver<Stream> {
    let (reader, writer) = tokio::io::split(TokioIo::new(connection));
    let (streams, accepted) = mpsc::unbounded_channel();
    tokio::spawn(read_frames(reader, Arc::new(Mutex::new(writer)), streams));
    accepted
}

async fn read_frames(
    mut reader: ReadHalf<TokioIo<Upgraded>>,
    writer: Writer,
    streams: mpsc::UnboundedSender<Stream>,
) -> Option<()> {
    let (mut open, mut zlib_header): (HashMap<u32, mpsc::Sender<_>>, &[u8]) = (HashMap::new(), &[0x78, 0x01]);
    loop {
        let (first, second) = (reader.read_u32().await.ok()?, reader.read_u32().await.ok()?);
        let mut payload = vec![0; second as usize & 0xff_ffff];
        reader.read_exact(&mut payload).await.ok()?;
        match first {
            SYN_STREAM => {
                // These bytes are an empty list of headers in a stored deflate block, followed by a flush.
                let headers =
                    [std::mem::take(&mut zlib_header), &[0, 4, 0, !4, !0, 0, 0, 0, 0], &[0, 0, 0, !0, !0]]
                        .concat();
                write(&writer, SYN_REPLY, 0, &[&payload[..4], &headers].concat()).await?;
                let (id, (sender, incoming)) =
                    (u32::from_be_bytes(payload[..4].try_into().unwrap()), mpsc::channel(4));
                open.insert(id, sender);
                let _ = streams.send(Stream { outgoing: Outgoing { id, writer: writer.clone() }, incoming });
            }
            PING => write(&writer, PING, 0, &payload).await?,
            CONTROL.. => {}
            id => {
                if let Some(stream) = open.get(&id) {
                    let _ = stream.send(payload).await;
                }
                if second >> 24 & u32::from(FIN) != 0 {
                    open.remove(&id);
                }
            }
        }
    }
}

impl Stream {
    /// Copies the stream's data to `to` until the peer closes its side.
    pub async fn copy_to(mut self, mut to: impl AsyncWrite + Unpin) {
        while let Some(data) = self.incoming.recv().await {
            let _ = to.write_all(&data).await;
        }
        let _ = to.shutdown().await;
    }
}

impl Outgoing {
    /// Sends all of `from`, then closes this side.
    pub async fn copy_from(self, mut from: impl AsyncRead + Unpin) {
        let mut buffer = vec![0; 32 * 1024];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            write(&self.writer, self.id, 0, &buffer[..length]).await;
        }
        write(&self.writer, self.id, FIN, &[]).await;
    }

    pub async fn close_connection(self) {
        let _ = self.writer.lock().await.shutdown().await;
    }
}

async fn write(writer: &Writer, first: u32, flags: u8, payload: &[u8]) -> Option<()> {
    let second = u32::from(flags) << 24 | payload.len() as u32;
    let mut writer = writer.lock().await;
    writer.write_all(&[&first.to_be_bytes(), &second.to_be_bytes(), payload].concat()).await.ok()?;
    writer.flush().await.ok()
}

const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const PING: u32 = CONTROL | 6;
const FIN: u8 = 1;
