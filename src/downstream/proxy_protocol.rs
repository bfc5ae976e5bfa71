//! Reads the PROXY protocol header in which a TCP load balancer passes on the client's address.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Reads exactly the header, and returns the client's address. Returns `None` if the connection is the load balancer's
/// own, such as a health check.
pub async fn read_header(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<SocketAddr>> {
    let invalid = |why: &str| io::Error::new(ErrorKind::InvalidData, format!("no valid PROXY header: {why}"));
    // The shortest header of either version is `PROXY UNKNOWN\r\n`.
    let mut header = vec![0; 15];
    socket.read_exact(&mut header).await?;
    if header.starts_with(v2::PROTOCOL_PREFIX) {
        header.push(socket.read_u8().await?);
        header.resize(16 + usize::from(u16::from_be_bytes([header[14], header[15]])), 0);
        socket.read_exact(&mut header[16..]).await?;
        let parsed = v2::Header::try_from(&header[..]).map_err(|error| invalid(&error.to_string()))?;
        return Ok(match (parsed.command, parsed.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(pair)) => {
                Some((pair.source_address, pair.source_port).into())
            }
            (v2::Command::Proxy, v2::Addresses::IPv6(pair)) => {
                Some((pair.source_address, pair.source_port).into())
            }
            _ => None,
        });
    }
    if !header.starts_with(b"PROXY ") {
        return Err(invalid("a trusted source has to send one"));
    }
    while !header.ends_with(b"\n") && header.len() < MAX_V1_LENGTH {
        header.push(socket.read_u8().await?);
    }
    Ok(match v1::Header::try_from(&header[..]).map_err(|error| invalid(&error.to_string()))?.addresses {
        v1::Addresses::Tcp4(pair) => Some((pair.source_address, pair.source_port).into()),
        v1::Addresses::Tcp6(pair) => Some((pair.source_address, pair.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

const MAX_V1_LENGTH: usize = 107;
