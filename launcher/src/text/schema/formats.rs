//! The values of `format` that are enforced. The grammar and the validator share these patterns.

use super::pattern::Pattern;
use std::{collections::HashMap, sync::LazyLock};

pub struct Format {
    pub source: String,
    pub pattern: Pattern,
}

pub static FORMATS: LazyLock<HashMap<&str, Format>> = LazyLock::new(|| {
    let compiled = |(name, body): (&'static str, String)| {
        let source = format!("^(?:{body})$");
        (name, Format { pattern: Pattern::new(&source).expect("a format's pattern is valid"), source })
    };
    sources().into_iter().map(compiled).collect()
});

const HEX: &str = "[0-9a-fA-F]";

fn sources() -> Vec<(&'static str, String)> {
    let (date, time) = (date(), time());
    let label = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    let hostname = format!(r"{label}(?:\.{label})*");
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    let pointer = "(?:/(?:[^/~]|~[01])*)*";
    let (uri, relative) = uris();
    vec![
        ("date-time", format!("{date}[Tt]{time}")),
        ("date", date),
        ("time", time),
        ("duration", duration()),
        ("email", format!(r"{atom}(?:\.{atom})*@(?:{hostname}|\[{}\])", ipv4())),
        ("hostname", hostname),
        ("ipv4", ipv4()),
        ("ipv6", ipv6()),
        ("uuid", format!("{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}")),
        ("uri-reference", format!("{uri}|{relative}")),
        ("uri", uri),
        ("json-pointer", pointer.into()),
        ("relative-json-pointer", format!("(?:0|[1-9][0-9]*)(?:#|{pointer})")),
    ]
}

/// From the year 1, since many parsers know no year 0.
fn date() -> String {
    let year = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let by_four = "(?:0[48]|[2468][048]|[13579][26])";
    let day = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31";
    format!("(?:{year}-(?:{day})|(?:[0-9]{{2}}{by_four}|{by_four}00)-02-29)")
}

fn time() -> String {
    let minute = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
    format!(r"(?:{minute}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{minute})|23:59:60(?:\.[0-9]+)?[Zz])")
}

/// As RFC 3339's appendix has it: no unit may be skipped between two that are given.
fn duration() -> String {
    let units = |[large, middle, small]: [char; 3]| {
        let from_middle = format!("[0-9]+{middle}(?:[0-9]+{small})?");
        format!("(?:[0-9]+{large}(?:{from_middle})?|{from_middle}|[0-9]+{small})")
    };
    let (days, hours) = (units(['Y', 'M', 'D']), units(['H', 'M', 'S']));
    format!("P(?:{days}(?:T{hours})?|T{hours}|[0-9]+W)")
}

fn ipv4() -> String {
    let byte = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    format!(r"{byte}(?:\.{byte}){{3}}")
}

/// Eight groups, or fewer with one `::`. An IPv4 address may stand for the last two.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let last_two = format!("(?:{group}:{group}|{})", ipv4());
    let shortened = (0..=7).map(|after: usize| {
        let head =
            if after == 7 { String::new() } else { format!("(?:(?:{group}:){{0,{}}}{group})?", 6 - after) };
        match after {
            0 => format!("{head}::"),
            1 => format!("{head}::{group}"),
            _ => format!("{head}::(?:{group}:){{{}}}{last_two}", after - 2),
        }
    });
    format!("(?:(?:{group}:){{6}}{last_two}|{})", shortened.collect::<Vec<_>>().join("|"))
}

/// RFC 3986's URI, and its relative reference.
fn uris() -> (String, String) {
    let character = |more: &str| format!("(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let (in_path, in_query) = (character(":@"), character(":@/?"));
    let segments = format!("(?:/{in_path}*)*");
    let host = format!(r"(?:\[{}\]|{}*)", ipv6(), character(""));
    let rooted =
        format!("//(?:{}*@)?{host}(?::[0-9]*)?{segments}|/(?:{in_path}+{segments})?", character(":"));
    let ending = format!(r"(?:\?{in_query}*)?(?:#{in_query}*)?");
    (
        format!("[a-zA-Z][a-zA-Z0-9+.-]*:(?:{rooted}|{in_path}+{segments})?{ending}"),
        format!("(?:{rooted}|{}+{segments})?{ending}", character("@")),
    )
}
