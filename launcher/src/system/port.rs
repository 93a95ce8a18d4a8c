//! The ports that a server listens on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use shardline_router::types::Problem;
use tokio::net::{TcpListener, TcpSocket};
use tracing::info;

const BACKLOG: u32 = 4096;

pub fn host(name: &str) -> IpAddr {
    // `localhost` is a wish for privacy. Any other name is most likely the `HOSTNAME` that a container sets.
    name.parse().unwrap_or_else(|_| {
        let address = if name == "localhost" { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        info!("The hostname {name:?} is no IP address; listening on {address}");
        address.into()
    })
}

/// Bound at once, so that a taken port shows before a long load; it is opened only after warm-up.
pub struct Port {
    socket: TcpSocket,
    address: SocketAddr,
    flag: &'static str,
}

impl Port {
    pub fn bind(address: SocketAddr, flag: &'static str) -> Result<Self, Problem> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok(Self { address: socket.local_addr()?, socket, flag })
        };
        bind().map_err(|error| problem(address, flag, &error))
    }

    pub fn open(self) -> Result<(TcpListener, SocketAddr), Problem> {
        let listener = self.socket.listen(BACKLOG).map_err(|error| problem(self.address, self.flag, &error))?;
        Ok((listener, self.address))
    }
}

fn problem(address: SocketAddr, flag: &str, error: &io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::AddrInUse => Problem::new(
            format!("Port {} is already in use", address.port()),
            format!("Stop what listens there, or choose another with {flag}"),
        ),
        _ => {
            Problem::new(format!("Cannot listen on {address}: {error}"), format!("Choose another --hostname or {flag}"))
        }
    }
}
