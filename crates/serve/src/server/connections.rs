//! Sockets. A connection that ends drops its request, and with it the tickets of its sequences.

use std::io;
use std::net::ToSocketAddrs;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use super::{Service, routes};
use crate::{Error, Result};

const MOST_HEADER_BYTES: usize = 64 << 10;

/// An address that is taken but not yet listened on, so that a mistake in it shows before the model is loaded.
pub struct Port(TcpSocket);

impl Port {
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let bind = || {
            // Of `localhost`'s addresses, every client tries the IPv4 one.
            let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
            let address = addresses.min_by_key(|address| address.is_ipv6()).ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address).map(|()| Self(socket))
        };
        bind().map_err(|error: io::Error| Error::Access(format!("cannot listen on {host}, port {port}: {error}")))
    }

    pub(super) fn listen(self) -> io::Result<TcpListener> {
        allow_more_files();
        self.0.listen(4096)
    }
}

/// The usual soft limit is 1,024, which is less than the queue holds.
fn allow_more_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 16));
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// It goes on while the server drains, so that a health check gets an answer.
pub(super) async fn accept(listener: TcpListener, service: Arc<Service>) {
    let router = routes::router(service.clone());
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(converse(stream, router.clone(), service.clone()))),
            // Out of file descriptors, most likely, until some connection ends.
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn converse(mut stream: TcpStream, router: Router, service: Arc<Service>) {
    let patience = service.settings.read_timeout;
    // A token is sent when it is made, and a peer that vanishes or stops reading is given up on.
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(patience));
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(patience));

    {
        let draining = Some(service.draining.subscribe()).filter(|draining| !*draining.borrow());
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(MOST_HEADER_BYTES);
        http.keep_alive(draining.is_some());
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router)));
        match draining {
            None => drop(connection.await),
            Some(mut draining) => {
                let is_open = matches!(select(connection.as_mut(), pin!(draining.changed())).await, Either::Right(_));
                if is_open {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }
        }
    }
    // Closing with bytes unread resets the connection, and a client still sending a refused body would miss the refusal.
    let _ = SockRef::from(&stream).shutdown(std::net::Shutdown::Write);
    let _ = timeout(Duration::from_secs(5), discard(&stream)).await;
}

async fn discard(stream: &TcpStream) -> io::Result<()> {
    let mut bytes = vec![0; 16 << 10];
    loop {
        stream.readable().await?;
        match stream.try_read(&mut bytes) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::yield_now().await,
        }
    }
}
