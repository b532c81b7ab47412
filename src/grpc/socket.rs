//! Where the service listens: on a TCP port, or on a Unix socket.

use std::{fmt, io, net::SocketAddr, os::unix};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Tcp(SocketAddr),
    /// A name in Linux's abstract namespace. Like loopback, that is shared by a pod's containers and by nobody else.
    /// It has no file, so it needs no volume and leaves nothing behind.
    Abstract(String),
}

impl Address {
    /// As gRPC's clients write it, cluster-autoscaler among them.
    pub const ABSTRACT_SCHEME: &str = "unix-abstract:";

    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Abstract(_) => true,
        }
    }

    /// Also returns the address with the port that was given out.
    pub async fn bind(&self) -> io::Result<(Bound, Self)> {
        match self {
            Self::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                let address = Self::Tcp(listener.local_addr()?);
                Ok((Bound::Tcp(listener.into_std()?), address))
            }
            Self::Abstract(name) => {
                let listener = UnixListener::bind(format!("\0{name}"))?;
                Ok((Bound::Unix(listener.into_std()?), self.clone()))
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Abstract(name) => write!(formatter, "{}{name}", Self::ABSTRACT_SCHEME),
        }
    }
}

/// A listening socket that belongs to no runtime yet.
pub enum Bound {
    Tcp(std::net::TcpListener),
    Unix(unix::net::UnixListener),
}

pub(super) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// On the current runtime.
    pub fn new(bound: Bound) -> io::Result<Self> {
        match bound {
            Bound::Tcp(listener) => TcpListener::from_std(listener).map(Self::Tcp),
            Bound::Unix(listener) => UnixListener::from_std(listener).map(Self::Unix),
        }
    }

    pub async fn accept(&self) -> io::Result<Socket> {
        Ok(match self {
            Self::Tcp(listener) => Socket::Tcp(listener.accept().await?.0),
            Self::Unix(listener) => Socket::Unix(listener.accept().await?.0),
        })
    }
}

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Socket {
    /// Waits until the peer has sent something.
    pub async fn spoken_to(self) -> io::Result<Box<dyn Io>> {
        Ok(match self {
            Self::Tcp(stream) => {
                // Nagle's algorithm would add about 40 ms to calls.
                stream.set_nodelay(true)?;
                stream.peek(&mut [0]).await?;
                Box::new(stream)
            }
            Self::Unix(stream) => {
                stream.readable().await?;
                Box::new(stream)
            }
        })
    }
}
