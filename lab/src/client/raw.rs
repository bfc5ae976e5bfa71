//! Sends and reads raw HTTP/1.1, for upgrades and for requests that a library would refuse to send.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{Dial, Protocol, Reply, Stream};

pub struct Raw(pub BufReader<Stream>);

impl Raw {
    pub async fn connect(dial: &Dial) -> Self {
        Self(BufReader::new(dial.clone().protocol(Protocol::Http1).connect().await.unwrap()))
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
        self.0.flush().await.unwrap();
    }

    /// Reads a response's status and headers, but not its body. Returns `None` if the server closes the
    /// connection first.
    pub async fn head(&mut self) -> Option<Reply> {
        let status = self.line().await?.split(' ').nth(1)?.parse().ok()?;
        let mut reply = Reply { status, headers: Default::default(), body: Default::default() };
        while let Some((name, value)) = self.line().await?.split_once(':') {
            reply.headers.append(
                name.parse::<http::HeaderName>().unwrap(),
                value.trim().as_bytes().try_into().unwrap(),
            );
        }
        Some(reply)
    }

    /// Reads a whole response, but nothing after the headers of a 101. Returns `None` if the server closes
    /// the connection first.
    pub async fn response(&mut self) -> Option<Reply> {
        let (reply, mut body) = (self.head().await?, Vec::new());
        if reply.header("transfer-encoding").is_some() {
            while let length @ 1.. = usize::from_str_radix(&self.line().await?, 16).unwrap() {
                body.extend(self.bytes(length).await?);
                self.line().await?;
            }
            self.line().await?;
        } else if let Some(length) = reply.header("content-length") {
            body = self.bytes(length.parse().unwrap()).await?;
        } else if reply.status >= 200 {
            let _ = crate::promptly("the end of a response", self.0.read_to_end(&mut body)).await;
        }
        Some(Reply { body: body.into(), ..reply })
    }

    pub async fn bytes(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        crate::promptly("bytes", self.0.read_exact(&mut bytes)).await.ok().map(|_| bytes)
    }

    /// Reads the server's next WebSocket frame, and returns its payload.
    pub async fn websocket_frame(&mut self) -> Option<Vec<u8>> {
        let length = match self.bytes(2).await?[1] {
            126 => self.0.read_u16().await.ok()?.into(),
            127 => self.0.read_u64().await.ok()? as usize,
            short => short.into(),
        };
        self.bytes(length).await
    }

    async fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        let read = crate::promptly("a line", self.0.read_line(&mut line)).await;
        matches!(read, Ok(1..)).then(|| line.trim_end().to_owned())
    }
}
