//! Flags that are recognised but not acted on. One that would change output or exposure is refused by
//! name; any other is ignored with a warning, so that a TGI command line still starts.

use crate::failure::{Failure, Name};
use clap::{Arg, ArgAction, ArgMatches, builder::BoolishValueParser};
use tracing::warn;

enum Verdict {
    Refused,
    Ignored(&'static str),
}
use Verdict::{Ignored, Refused};

struct Flag {
    name: &'static str,
    takes_value: bool,
    /// The value that asks for what we do anyway.
    neutral: Option<&'static str>,
    verdict: Verdict,
}

const fn value(name: &'static str, verdict: Verdict) -> Flag {
    Flag { name, takes_value: true, neutral: None, verdict }
}

const fn switch(name: &'static str, verdict: Verdict) -> Flag {
    Flag { takes_value: false, ..value(name, verdict) }
}

const CHUNKED: Verdict = Ignored("prompts are cut into chunks that ride along with running requests");
const NO_WATERMARK: Verdict = Ignored("watermarks are not supported");
const NO_TUNNEL: Verdict = Ignored("no tunnel is opened");

const FLAGS: &[Flag] = &[
    switch("ngrok", Refused),
    switch("disable-custom-kernels", Ignored("`--kernels reference` runs plain torch")),
    value("waiting-served-ratio", CHUNKED),
    value("max-waiting-tokens", CHUNKED),
    value("prometheus-port", Ignored("/metrics is on the main port")),
    value("watermark-gamma", NO_WATERMARK),
    value("watermark-delta", NO_WATERMARK),
    value("ngrok-authtoken", NO_TUNNEL),
    value("ngrok-edge", NO_TUNNEL),
    Flag { neutral: Some("off"), ..value("usage-stats", Ignored("no usage statistics are ever sent")) },
];

/// TGI's variables that have no flag, and no meaning here.
const VARIABLES: [(&str, &str); 4] = [
    ("ATTENTION", "`--kernels` chooses the kernels"),
    ("PREFILL_CHUNKING", "long prompts are always cut into chunks"),
    ("TGI_WIGGLE_ROOM", "`--cuda-memory-fraction` and `--max-gpu-memory` bound the memory"),
    ("MAX_IMAGE_FETCH_SIZE", "`--payload-limit` bounds the images that a request has fetched"),
];

impl Flag {
    fn variable(&self) -> String {
        self.name.to_uppercase().replace('-', "_")
    }

    fn is_set(&self, matches: &ArgMatches) -> bool {
        if !self.takes_value {
            return matches.get_flag(self.name);
        }
        let mut values = matches.get_many::<String>(self.name).into_iter().flatten();
        values.any(|value| Some(value.as_str()) != self.neutral)
    }
}

pub fn arguments() -> impl Iterator<Item = Arg> {
    FLAGS.iter().map(|flag| {
        let argument = Arg::new(flag.name).long(flag.name).env(flag.variable()).hide(true);
        match flag.takes_value {
            true => argument.action(ArgAction::Append),
            false => argument.action(ArgAction::SetTrue).value_parser(BoolishValueParser::new()),
        }
    })
}

/// The flag reference's table.
pub fn rows() -> String {
    let flags = FLAGS.iter().map(|flag| {
        let variable = format!(", `{}`", flag.variable());
        let unless = flag.neutral.map(|value| format!(" unless it is `{value}`")).unwrap_or_default();
        match flag.verdict {
            Refused => format!("| `--{}`{variable} | Refused{unless} |\n", flag.name),
            Ignored(reason) => {
                format!("| `--{}`{variable} | Ignored, with a warning{unless}: {reason} |\n", flag.name)
            }
        }
    });
    flags
        .chain(VARIABLES.map(|(name, reason)| format!("| `{name}` | Ignored, with a warning: {reason} |\n")))
        .collect()
}

/// Never repeats a value, since some are secrets.
pub fn judge(matches: &ArgMatches) -> Result<(), Failure> {
    let mut refused = Vec::new();
    for flag in FLAGS.iter().filter(|flag| flag.is_set(matches)) {
        let mut name = format!("`--{}`", flag.name);
        if matches.value_source(flag.name) == Some(clap::parser::ValueSource::EnvVariable) {
            name += &format!(" (from the variable `{}`)", flag.variable());
        }
        match flag.verdict {
            Refused => refused.push(name),
            Ignored(reason) => warn!("{name} is ignored: {reason}"),
        }
    }
    for (name, reason) in VARIABLES {
        if std::env::var_os(name).is_some_and(|value| !value.is_empty()) {
            warn!("The variable `{name}` is ignored: {reason}");
        }
    }
    if refused.is_empty() {
        return Ok(());
    }
    let verb = if refused.len() == 1 { "is" } else { "are" };
    let cause = format!("{} {verb} not supported", refused.join(" and "));
    Err(Failure::new(Name::ArgumentValidation, cause)
        .with_hint("Start without; `--help` lists what is supported"))
}
