//! `--allow-image-hosts`: where a client can make this server connect to.

use reqwest::Url;
use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

#[derive(Clone, Default)]
pub struct ImageHosts(Arc<[Entry]>);

struct Entry {
    /// As a URL has it. Under a wildcard it is the ending, with its dot, or empty.
    name: String,
    is_wildcard: bool,
    port: Option<u16>,
}

/// What a host's name may resolve to.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord)]
pub enum Reach {
    /// Whoever registers a name under a wildcard chooses its address, and could choose one inside our network.
    Public,
    Anywhere,
}

impl ImageHosts {
    /// An error is the entry that is no host.
    pub fn new(entries: &[String]) -> Result<Self, &str> {
        let entries = entries.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty());
        entries.map(|entry| Entry::parse(entry).ok_or(entry)).collect::<Result<_, _>>().map(Self)
    }

    /// Gives `None` for a URL that may not be fetched.
    pub fn reach(&self, url: &Url) -> Option<Reach> {
        let host =
            url.host_str().filter(|_| ["http", "https"].contains(&url.scheme()))?.trim_end_matches('.');
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let on_port =
            self.0.iter().filter(|entry| entry.port.is_none() || entry.port == url.port_or_known_default());
        let reaches = on_port.filter_map(|Entry { name, is_wildcard, .. }| match (is_wildcard, address) {
            (false, _) => (name == host).then_some(Reach::Anywhere),
            (true, Some(address)) => (name.is_empty() && is_public(address)).then_some(Reach::Public),
            (true, None) => host.ends_with(name).then_some(Reach::Public),
        });
        reaches.max()
    }
}

impl Entry {
    fn parse(entry: &str) -> Option<Self> {
        if entry == "*" {
            return Some(Self { name: String::new(), is_wildcard: true, port: None });
        }
        let (is_wildcard, host) = entry.strip_prefix("*.").map_or((false, entry), |rest| (true, rest));
        let host = if host.parse::<std::net::Ipv6Addr>().is_ok() { format!("[{host}]") } else { host.into() };
        let url = Url::parse(&format!("http://{host}"))
            .ok()
            .filter(|_| !host.contains(['/', '*', '@', '?', '#']))?;
        let name = format!("{}{}", if is_wildcard { "." } else { "" }, url.host_str()?.trim_end_matches('.'));
        // A URL forgets its scheme's usual port.
        Some(Self { name, is_wildcard, port: url.port().or(host.ends_with(":80").then_some(80)) })
    }
}

/// The standard library's `is_global` is not stable yet.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            let [first, second, third, _] = address.octets();
            let is_reserved = matches!(
                (first, second, third),
                (0 | 224.., ..) | (100, 64..128, _) | (192, 0, 0) | (198, 18..20, _)
            );
            !(is_reserved
                || address.is_private()
                || address.is_loopback()
                || address.is_link_local()
                || address.is_documentation())
        }
        IpAddr::V6(address) => match address.segments() {
            // NAT64 leads to the IPv4 address in the last 32 bits.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into()),
            // These are tunnels, and examples.
            [0x2002, ..] | [0x2001, 0..0x200 | 0xdb8, ..] => false,
            [first, ..] => first >> 13 == 1,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach(entries: &str, url: &str) -> Option<Reach> {
        let entries: Vec<_> = entries.split(',').map(String::from).collect();
        ImageHosts::new(&entries).unwrap().reach(&url.parse().unwrap())
    }

    #[test]
    fn a_named_host_is_reached_wherever_it_is_and_no_other_is() {
        let entries = "Images.Example.com,10.0.0.7:9000,::1";
        for url in [
            "https://images.example.com./a",
            "http://images.example.com:81",
            "http://10.0.0.7:9000",
            "http://[::1]:1",
        ] {
            assert_eq!(reach(entries, url), Some(Reach::Anywhere), "{url}");
        }
        let others = [
            "http://10.0.0.7",
            "http://images.example.com@other.test",
            "http://images.example.com.other.test",
            "ftp://images.example.com",
            "file:///a.png",
        ];
        for url in others {
            assert_eq!(reach(entries, url), None, "{url}");
        }
        assert_eq!(reach("", "https://example.com"), None);
    }

    #[test]
    fn a_wildcard_reaches_only_public_addresses() {
        assert_eq!(reach("*.example.com", "https://a.b.example.com"), Some(Reach::Public));
        assert_eq!(reach("*.example.com", "https://notexample.com"), None);
        assert_eq!(reach("*", "http://1.1.1.1"), Some(Reach::Public));
        for host in [
            "127.1",
            "0x7f000001",
            "0.0.0.0",
            "169.254.1.1",
            "100.64.0.1",
            "192.168.0.1",
            "[::ffff:10.0.0.1]",
            "[fd00::1]",
            "[64:ff9b::a00:1]",
        ] {
            assert_eq!(reach("*", &format!("http://{host}")), None, "{host}");
        }
    }

    #[test]
    fn an_entry_that_is_no_host_is_refused() {
        for entry in
            ["https://example.com", "example.com/images", "a*.example.com", "a b", "example.com:port"]
        {
            assert_eq!(ImageHosts::new(&[entry.into()]).err(), Some(entry));
        }
    }
}
