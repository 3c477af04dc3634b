//! Keeps other sites' pages away from a server whose only protection is that it listens on loopback.
//!
//! A site can point its own name at 127.0.0.1 once its page has loaded (DNS rebinding). To the browser the
//! server is then part of that site, so CORS does not apply. But the page cannot choose its `Host` and
//! `Origin`, which still hold the site's name.

use super::{App, Options, error::ApiError, routes::refuse};
use axum::{
    Router,
    extract::Request,
    http::{
        HeaderMap, Method, StatusCode,
        header::{HOST, ORIGIN},
    },
    middleware::{Next, from_fn},
};
use std::net::{IpAddr, SocketAddr};

/// No public name ends in these. `host.docker.internal` is how a container reaches its host.
const PRIVATE_ENDINGS: [&str; 4] = [".localhost", ".localdomain", ".local", ".internal"];

/// `address` is the one that the routes are served on.
pub fn guard(routes: Router, app: &App, address: SocketAddr) -> Router {
    let Options { keys, cors_origins, hostname, .. } = &app.options;
    let origins: Vec<_> = cors_origins.iter().flat_map(|origin| origin.to_str()).map(String::from).collect();
    if keys.are_required() || !address.ip().to_canonical().is_loopback() || origins.contains(&"*".into()) {
        return routes;
    }
    let trusted = Trusted { origins, hostname: hostname.clone(), port: address.port() };
    routes.layer(from_fn(move |request: Request, next: Next| {
        let is_foreign = trusted.is_foreign_page(request.method(), request.headers());
        async move {
            if !is_foreign {
                return next.run(request).await;
            }
            let message = "This server has no API key and listens on loopback, so it refuses other sites' \
                pages. Open it as localhost, or start it with `--api-key` or `--cors-allow-origin`";
            refuse(request.uri().path(), ApiError::new(StatusCode::FORBIDDEN, "authentication", message))
        }
    }))
}

#[derive(Clone)]
struct Trusted {
    origins: Vec<String>,
    hostname: Option<String>,
    port: u16,
}

impl Trusted {
    fn is_foreign_page(&self, method: &Method, headers: &HeaderMap) -> bool {
        let header = |name| Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).to_lowercase());
        let host = header(HOST).unwrap_or_default();
        // A proxy may pass its own public name on, but then with its own port.
        let is_rebound = self.is_foreign(&host) && name_and_port(&host).1 == self.port;
        match header(ORIGIN) {
            Some(origin) if self.origins.contains(&origin) => false,
            // A page can ask for this in place of its origin.
            Some(origin) if origin == "null" => true,
            // A page under https cannot be rebound, since nothing on loopback has its certificate.
            Some(origin) => {
                is_rebound || origin.strip_prefix("http://").is_some_and(|site| self.is_foreign(site))
            }
            // A browser leaves the origin out only of these.
            None => is_rebound && [Method::GET, Method::HEAD].contains(method),
        }
    }

    /// Whether a stranger could own the name in this `name:port`.
    fn is_foreign(&self, authority: &str) -> bool {
        let (name, _) = name_and_port(authority);
        let is_allowed =
            |origin: &String| origin.split_once("://").is_some_and(|(_, site)| site == authority);
        name.contains('.')
            && name.trim_matches(['[', ']']).parse::<IpAddr>().is_err()
            && !PRIVATE_ENDINGS.iter().any(|ending| name.ends_with(ending))
            && !self.hostname.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
            && !self.origins.iter().any(is_allowed)
    }
}

fn name_and_port(authority: &str) -> (&str, u16) {
    let with_port = authority.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
    with_port.unwrap_or((authority, 80))
}

#[test]
fn a_rebound_page_is_told_from_a_proxy_and_from_a_program() {
    let origins = vec!["http://app.example:3000".into()];
    let trusted = Trusted { origins, hostname: Some("Own.example".into()), port: 3000 };
    let cases = [
        (Method::POST, "other.example:3000", "http://other.example:3000", true),
        (Method::POST, "other.example:8080", "http://other.example:8080", true),
        (Method::POST, "other.example:8080", "null", true),
        (Method::POST, "shardline", "http://other.example:8080", true),
        (Method::GET, "other.example:3000", "", true),
        (Method::GET, "localhost.other.example:3000", "", true),
        (Method::GET, "127.0.0.1.other.example.:3000", "", true),
        (Method::POST, "other.example:3000", "", false),
        (Method::POST, "localhost:3000", "http://localhost:3000", false),
        (Method::POST, "[::1]:3000", "http://[::1]:3000", false),
        (Method::POST, "shardline", "http://127.0.0.1:8080", false),
        (Method::POST, "llm.example", "https://llm.example", false),
        (Method::POST, "127.0.0.1:3000", "http://app.example:3000", false),
        (Method::GET, "llm.example", "", false),
        (Method::GET, "app.example:3000", "", false),
        (Method::GET, "own.example:3000", "", false),
        (Method::GET, "host.docker.internal:3000", "", false),
    ];
    for (method, host, origin, is_foreign) in cases {
        let given = [(HOST, host), (ORIGIN, origin)].into_iter().filter(|(_, value)| !value.is_empty());
        let headers = given.map(|(name, value)| (name, value.parse().unwrap())).collect();
        assert_eq!(trusted.is_foreign_page(&method, &headers), is_foreign, "{method} {host} {origin}");
    }
}
