//! Opens TCP ports, on hosts with IPv4, IPv6 or both.

use crate::proto::control::Problem;
use std::{
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
};
use tokio::net::{TcpListener, TcpSocket};

/// The queue holds a burst of connections while the launcher is busy.
const BACKLOG: u32 = 4096;

/// `::` means every address that the host has, of either family.
pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener, Problem> {
    let listener = match listen(address) {
        Err(error) if address.ip().is_unspecified() && lacks_the_family(&error) => {
            listen((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        other => other,
    };
    listener.map_err(|error| Problem {
        kind: "port".into(),
        subject: flag.into(),
        message: format!("port {} on {} cannot be opened: {error}", address.port(), address.ip()),
        hint: format!("Choose another `{flag}` or `--hostname`, or stop the program that holds it"),
    })
}

/// Which of a name's addresses to listen on: one that this host has, and IPv4 if it has both.
pub fn first_local(addresses: impl IntoIterator<Item = SocketAddr>) -> Option<SocketAddr> {
    let is_local = |mut address: SocketAddr| {
        address.set_port(0);
        UdpSocket::bind(address).is_ok()
    };
    addresses.into_iter().min_by_key(|address| (!is_local(*address), address.is_ipv6()))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        // The default is the host's `net.ipv6.bindv6only`.
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit this, so that each token leaves at once.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn lacks_the_family(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EPROTONOSUPPORT | libc::EADDRNOTAVAIL))
}

#[test]
fn of_a_names_addresses_one_that_this_host_has_is_chosen() {
    let [elsewhere, local] = ["203.0.113.7:80", "127.0.0.1:80"].map(|address| address.parse().unwrap());
    assert_eq!(first_local([elsewhere, local]), Some(local));
    assert_eq!(first_local([elsewhere]), Some(elsewhere));
}
