//! Who a request comes from: the check of `--api-key`, and the caller's own part of the prefix cache.

use super::error::{ApiError, Result};
use crate::scheduler::Salt;
use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use std::{net::IpAddr, sync::Arc};
use subtle::ConstantTimeEq;

/// The address that a connection comes from. It is an extension of each of the connection's requests.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

/// The values of `--api-key`. They have no `Debug` or `Display`, so they cannot reach a log.
#[derive(Clone)]
pub struct Keys(Arc<[String]>);

impl Keys {
    /// Each line of a value is a key. `None` if a value has no key, or one that no client could send.
    pub fn new(values: &[String]) -> Option<Self> {
        let lines = values.iter().flat_map(|value| value.lines()).map(str::trim);
        let keys: Arc<[String]> = lines.filter(|line| !line.is_empty()).map(String::from).collect();
        let is_printable = |key: &String| key.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        let has_blank = values.iter().any(|value| value.trim().is_empty());
        (!has_blank && keys.iter().all(is_printable)).then_some(Self(keys))
    }

    pub fn are_required(&self) -> bool {
        !self.0.is_empty()
    }

    /// The index of the key that the request holds, or `None` on a server without keys.
    pub(super) fn check(&self, headers: &HeaderMap) -> Result<Option<usize>> {
        if !self.are_required() {
            return Ok(None);
        }
        let given = credentials(headers);
        let index_of = |given: &&[u8]| self.0.iter().position(|key| given.ct_eq(key.as_bytes()).into());
        // Anthropic's clients may send both headers, with a placeholder in one.
        let message = match given.iter().find_map(index_of) {
            Some(index) => return Ok(Some(index)),
            None if given.is_empty() => {
                "This server needs its API key, as `Authorization: Bearer <key>` or `x-api-key`"
            }
            None => "The API key is wrong",
        };
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "authentication", message))
    }

    /// Requests share cached prefixes only if this salt is the same.
    pub(super) fn caller(&self, headers: &HeaderMap, peer: Option<&Peer>) -> Result<Salt> {
        if let Some(index) = self.check(headers)? {
            // Its index could be another key's after a new start, which `--kv-cache-dir` outlasts.
            return Ok(Salt::new(0, "key", &self.0[index]));
        }
        // Anybody can send any header, and many clients send the same placeholder for a key. So headers
        // never replace the address. They only tell apart the callers behind it, such as a proxy's.
        let address = peer.map(|Peer(address)| address.to_canonical());
        let claims = [AUTHORIZATION.as_str(), "x-api-key", "x-forwarded-for"]
            .map(|name| Vec::from_iter(headers.get_all(name)));
        Ok(Salt::new(0, "address", (address, claims)))
    }
}

/// It divides a caller's part of the prefix cache further.
pub fn cache_salt(text: &str) -> Salt {
    Salt::new(0, "cache_salt", text)
}

fn credentials(headers: &HeaderMap) -> Vec<&[u8]> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    [bearer, header("x-api-key")].into_iter().flatten().map(|key| key.trim().as_bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(keys: &[&str], address: &str, headers: &[(&'static str, &str)]) -> Option<Salt> {
        let keys = Keys::new(&Vec::from_iter(keys.iter().map(|key| key.to_string()))).unwrap();
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        keys.caller(&headers.collect(), Some(&Peer(address.parse().unwrap()))).ok()
    }

    #[test]
    fn with_keys_a_caller_is_the_key_that_matched() {
        let caller = |address, headers: &[_]| caller(&["one, whole", "two\n\nthree\n"], address, headers);
        let two = caller("10.0.0.1", &[("authorization", "Bearer two")]);
        assert!(two.is_some());
        assert_eq!(two, caller("10.0.0.2", &[("authorization", "Bearer unused"), ("x-api-key", "two")]));
        for other in ["one, whole", "three"] {
            let other = caller("10.0.0.1", &[("x-api-key", other)]);
            assert!(other.is_some() && other != two);
        }
        assert_eq!(caller("10.0.0.1", &[("x-api-key", "one")]), None);
        assert_eq!(caller("10.0.0.1", &[("x-api-key", "")]), None);
    }

    #[test]
    fn without_keys_no_header_stands_for_another_address() {
        assert_eq!(caller(&[], "10.0.0.1", &[]), caller(&[], "::ffff:10.0.0.1", &[]));
        let claims: [&[_]; 5] = [
            &[],
            &[("authorization", "Bearer unused")],
            &[("authorization", "Basic YTpi")],
            &[("x-api-key", "10.0.0.1")],
            &[("x-forwarded-for", "10.0.0.1")],
        ];
        let all = ["10.0.0.1", "10.0.0.2"].map(|address| claims.map(|claim| caller(&[], address, claim)));
        let distinct: std::collections::HashSet<_> = all.into_iter().flatten().flatten().collect();
        assert_eq!(distinct.len(), 10);
    }
}
