//! Fetches an image from an allowed host, within the request's memory and a time.

use super::hosts::{Reach, is_public};
use crate::api::{
    Accepted,
    error::{ApiError, Result},
};
use bytes::Bytes;
use reqwest::{Client, Response, Url, header::LOCATION, redirect::Policy};
use std::net::SocketAddr;
use tokio::{net::lookup_host, time::timeout};

const MAX_REDIRECTS: usize = 5;
/// A connection's buffers, and the host's certificate authorities.
const CLIENT_BYTES: usize = 2 << 20;

/// The file may have at most `max_bytes`.
pub async fn fetch(accepted: &Accepted, path: &str, url: &str, max_bytes: usize) -> Result<Bytes> {
    let refuse = |complaint: String| ApiError::invalid(path, complaint);
    let url = Url::parse(url)
        .map_err(|_| refuse("must have a URL that begins with data:, http: or https:".into()))?;
    let (patience, mut lease) =
        (accepted.service.options.client_timeout, accepted.account.take(CLIENT_BYTES).await?);
    let download = async {
        let (mut response, mut data) = (follow(accepted, url).await.map_err(refuse)?, Vec::new());
        while let Some(chunk) =
            response.chunk().await.map_err(|_| refuse("has a URL whose download broke off".into()))?
        {
            if data.len() + chunk.len() > max_bytes {
                return Err(refuse(
                    "has a URL that takes the request's images over `--payload-limit`".into(),
                ));
            }
            // The list doubles as it grows.
            lease.resize(CLIENT_BYTES + 2 * (data.len() + chunk.len())).await?;
            data.extend_from_slice(&chunk);
        }
        data.shrink_to_fit();
        Ok(data.into())
    };
    timeout(patience, download).await.unwrap_or_else(|_| {
        Err(refuse(format!("has a URL that took over `--client-timeout`, {} s", patience.as_secs_f64())))
    })
}

/// Each redirect is checked as the first URL is. An error goes on from the part's path.
async fn follow(accepted: &Accepted, mut url: Url) -> Result<Response, String> {
    for redirects in 0..=MAX_REDIRECTS {
        let Some(reach) = accepted.service.options.image_hosts.reach(&url) else {
            let verb = if redirects == 0 { "is on" } else { "redirects to" };
            return Err(format!(
                "has a URL that {verb} a host outside `--allow-image-hosts`: send a data: URL instead"
            ));
        };
        let response = client_for(&url, reach).await?.get(url.clone()).send().await;
        let response =
            response.map_err(|_| "has a URL whose host cannot be reached, or has no valid certificate")?;
        let location =
            response.headers().get(LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
        match (response.status(), location) {
            (status, _) if status.is_success() => return Ok(response),
            (status, Some(next)) if status.is_redirection() => url = next,
            (status, _) => {
                return Err(format!("has a URL that is answered with the status {}", status.as_u16()));
            }
        }
    }
    Err(format!("has a URL that redirects more than {MAX_REDIRECTS} times"))
}

/// It connects to the very addresses that were checked, since a second lookup could give others.
async fn client_for(url: &Url, reach: Reach) -> Result<Client, String> {
    let mut builder = Client::builder()
        .redirect(Policy::none())
        .no_proxy()
        .user_agent(concat!("shardline/", env!("CARGO_PKG_VERSION")));
    if let Some(name) = url.domain() {
        let found = lookup_host((name, 0)).await.into_iter().flatten();
        let addresses: Vec<SocketAddr> =
            found.filter(|found| reach == Reach::Anywhere || is_public(found.ip())).collect();
        if addresses.is_empty() {
            return Err("has a URL whose host has no address that may be reached".into());
        }
        builder = builder.resolve_to_addrs(name, &addresses);
    }
    if url.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    }
    // This reads the certificate authorities from disk.
    let built = tokio::task::spawn_blocking(|| {
        #[expect(
            deprecated,
            reason = "the other provider needs a C++ toolchain, for key exchanges that no image needs"
        )]
        let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
        builder.build().ok()
    });
    built
        .await
        .ok()
        .flatten()
        .ok_or_else(|| "has an https: URL, and this host has no certificate authorities".into())
}
