//! Accepts connections, within bounds that a slow or hostile caller cannot use up.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Fuse},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    task::{self, AbortHandle, JoinSet},
    time,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::Connected;

use super::{
    Tls,
    socket::{Io, Listener, Socket},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Beyond this the oldest handshake is dropped, so that idle sockets cannot lock a real caller out.
const MAX_HANDSHAKES: usize = 64;
/// Beyond this the oldest connection that has made no call is dropped. If all have, the newcomer is.
const MAX_CONNECTIONS: usize = 128;
/// A gRPC client that is dropped for this connects again when it has a call to make.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Connection {
    io: Box<dyn Io>,
    peer: Arc<Peer>,
    /// Ends when the peer has had its time, or must make way.
    grace: Fuse<BoxFuture<'static, ()>>,
}

/// The other end of a connection.
#[derive(Default)]
pub struct Peer {
    has_called: AtomicBool,
    dismissed: CancellationToken,
}

impl Peer {
    pub fn note_call(&self) {
        self.has_called.store(true, Ordering::Relaxed);
    }

    fn has_called(&self) -> bool {
        self.has_called.load(Ordering::Relaxed)
    }
}

impl Connection {
    fn new(io: Box<dyn Io>, peer: Arc<Peer>) -> Self {
        let dismissed = peer.dismissed.clone().cancelled_owned();
        let grace = time::timeout(FIRST_CALL_TIMEOUT, dismissed).map(drop).boxed().fuse();
        Self { io, peer, grace }
    }

    /// Also has the connection's task woken when its grace ends.
    fn check_grace(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if !self.peer.has_called() && self.grace.poll_unpin(context).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }
}

pub struct Acceptor {
    listener: Listener,
    tls: Option<Arc<Tls>>,
    handshakes: JoinSet<io::Result<Box<dyn Io>>>,
    oldest_first: VecDeque<AbortHandle>,
    /// Of the open connections, the oldest first.
    peers: Vec<Weak<Peer>>,
}

impl Acceptor {
    pub fn new(listener: Listener, tls: Option<Tls>) -> Self {
        Self {
            listener,
            tls: tls.map(Arc::new),
            handshakes: JoinSet::new(),
            oldest_first: VecDeque::new(),
            peers: Vec::new(),
        }
    }

    pub async fn next(&mut self) -> Connection {
        loop {
            tokio::select! {
                biased;
                Some(finished) = self.handshakes.join_next() => match finished {
                    Ok(Ok(io)) => match self.admit() {
                        Some(peer) => return Connection::new(io, peer),
                        None => tracing::debug!("turned a caller away: too many connections"),
                    },
                    Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => tracing::warn!("turned a caller away: {error}"),
                    _ => {}
                },
                accepted = self.listener.accept() => match accepted {
                    Ok(socket) => {
                        self.begin(socket);
                        // A dropped socket is closed by its own task, which must get its turn before the next is taken.
                        task::yield_now().await;
                    }
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        time::sleep(ACCEPT_RETRY).await;
                    }
                },
            }
        }
    }

    fn admit(&mut self) -> Option<Arc<Peer>> {
        self.peers.retain(|peer| peer.strong_count() > 0);
        if self.peers.len() >= MAX_CONNECTIONS {
            let is_idle = |peer: &Weak<Peer>| peer.upgrade().is_none_or(|peer| !peer.has_called());
            let oldest_idle = self.peers.iter().position(is_idle)?;
            self.peers
                .remove(oldest_idle)
                .upgrade()
                .inspect(|peer| peer.dismissed.cancel());
        }
        let peer = Arc::<Peer>::default();
        self.peers.push(Arc::downgrade(&peer));
        Some(peer)
    }

    fn begin(&mut self, socket: Socket) {
        self.oldest_first.retain(|handshake| !handshake.is_finished());
        if self.oldest_first.len() >= MAX_HANDSHAKES {
            self.oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        let tls = self.tls.clone();
        let handshake = async move { time::timeout(HANDSHAKE_TIMEOUT, handshake(socket, tls)).await? };
        self.oldest_first.push_back(self.handshakes.spawn(handshake));
    }
}

async fn handshake(socket: Socket, tls: Option<Arc<Tls>>) -> io::Result<Box<dyn Io>> {
    let io = socket.spoken_to().await?;
    Ok(match tls {
        Some(tls) => Box::new(tls.acceptor().accept(io).await?),
        None => io,
    })
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check_grace(context)?;
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.check_grace(context)?;
        Pin::new(&mut self.io).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
