//! Puts a command line of vLLM's or llama.cpp's into our own words, before it is parsed.

mod table;

use crate::{
    failure::{Failure, Name},
    supervisor::KEY_VARIABLES,
};
use serde_json::{Map, Value};
use std::{collections::VecDeque, env, ffi::OsString};
use table::{FLAGS, Meaning, Takes};
use tracing::{info, warn};

#[derive(Default)]
pub struct Translation {
    /// Each flag is one word, which holds its value too.
    pub words: Vec<OsString>,
    /// Whether the model is a bare word, or a flag is one that only another server has.
    is_foreign: bool,
    remarks: Vec<String>,
    warnings: Vec<String>,
    /// Each is a flag, and what to do in its place.
    refusals: Vec<(String, String)>,
}

/// `ours` has the flags that the command takes. `takes_a_model` says whether a bare word is the model.
pub fn translate(
    words: Vec<OsString>,
    ours: &clap::Command,
    takes_a_model: bool,
) -> Result<Translation, Failure> {
    let (mut rest, mut done) = (VecDeque::from(words), Translation::default());
    let mut dotted: Vec<(String, Map<String, Value>)> = Vec::new();
    while let Some(word) = rest.pop_front() {
        let Some(text) = word.to_str().filter(|text| text.starts_with('-')) else {
            let is_the_model = takes_a_model && done.value_of("model-id").is_none();
            done.is_foreign |= is_the_model;
            done.words.push(if is_the_model { joined("--model-id", word) } else { word });
            continue;
        };
        let (name, inline) =
            text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
        let (name, member) = name.split_once('.').map_or((name, None), |(name, member)| (name, Some(member)));
        let name = name.replace('_', "-");
        let Some((takes, meaning)) = look_up(&name) else {
            done.push_own(ours, &name, inline, &word, &mut rest);
            continue;
        };
        done.is_foreign |=
            !ours.get_arguments().any(|own| own.get_long() == name.strip_prefix("--").or(Some("")));
        let mut values: Vec<OsString> = Vec::from_iter(inline);
        let is_value = |word: &mut OsString| !word.as_encoded_bytes().starts_with(b"-");
        match takes {
            _ if !values.is_empty() => {}
            Takes::Nothing => {}
            Takes::One => {
                values.extend(rest.pop_front_if(|word| !word.as_encoded_bytes().starts_with(b"--")))
            }
            // Until the model has been named, a second word is taken for that.
            Takes::Several if done.value_of("model-id").is_none() => {
                values.extend(rest.pop_front_if(is_value))
            }
            Takes::Several => values.extend(std::iter::from_fn(|| rest.pop_front_if(is_value))),
        }
        match (member, values.first()) {
            // vLLM lets each member of a flag's JSON be a flag of its own.
            (Some(member), Some(value)) => {
                let (text, at) =
                    (value.to_string_lossy(), dotted.iter().position(|(other, _)| *other == name));
                let at = at.unwrap_or_else(|| {
                    dotted.push((name, Map::new()));
                    dotted.len() - 1
                });
                dotted[at].1.insert(member.replace('-', "_"), text.parse().unwrap_or_else(|_| text.into()));
            }
            _ => done.push_foreign(&name, takes, meaning, values),
        }
    }
    for (name, members) in dotted {
        let (takes, meaning) = look_up(&name).expect("it was found before");
        done.push_foreign(&name, takes, meaning, vec![Value::Object(members).to_string().into()]);
    }
    done.refusal().map_or(Ok(done), Err)
}

fn look_up(name: &str) -> Option<(Takes, Meaning)> {
    let row = FLAGS.iter().find(|(names, ..)| names.split(' ').any(|listed| listed == name));
    row.map(|&(_, takes, meaning)| (takes, meaning))
}

fn joined(flag: &str, value: OsString) -> OsString {
    [flag.into(), value].join("=".as_ref())
}

impl Translation {
    /// The last value of our flag with this name.
    pub fn value_of(&self, name: &str) -> Option<String> {
        let prefix = format!("--{name}=");
        self.words.iter().rev().find_map(|word| Some(word.to_string_lossy().strip_prefix(&prefix)?.into()))
    }

    /// A server that had a key under its old name must not be open under its new one.
    pub fn adopt_key_variable(&mut self) {
        let has_key = self.value_of("api-key").is_some() || env::var_os("API_KEY").is_some();
        let given = |name| Some((name, env::var_os(name).filter(|key| !key.is_empty())?));
        if let Some((name, key)) =
            KEY_VARIABLES.into_iter().find_map(given).filter(|_| self.is_foreign && !has_key)
        {
            self.words.push(joined("--api-key", key));
            self.remarks.push(format!("The variable `{name}` is taken as `API_KEY`"));
        }
    }

    /// Call it once the log has been started.
    pub fn log(&self) {
        self.remarks.iter().for_each(|remark| info!("{remark}"));
        self.warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    /// A flag that nobody has stays as it is, for the parser to refuse.
    fn push_own(
        &mut self,
        ours: &clap::Command,
        name: &str,
        inline: Option<OsString>,
        word: &OsString,
        rest: &mut VecDeque<OsString>,
    ) {
        let is_named = |flag: &&clap::Arg| {
            flag.get_long().is_some_and(|long| name == format!("--{long}"))
                || flag.get_short().is_some_and(|short| name == format!("-{short}"))
        };
        let Some(flag) = ours.get_arguments().find(is_named) else { return self.words.push(word.clone()) };
        if flag.get_action().takes_values() {
            let is_value = |word: &mut OsString| {
                flag.is_allow_hyphen_values_set() || !word.as_encoded_bytes().starts_with(b"--")
            };
            let value = inline.or_else(|| rest.pop_front_if(is_value));
            return self.words.push(value.map_or(name.into(), |value| joined(name, value)));
        }
        // A table of `--models` and `shardline.LLM` give a switch as they give any value.
        match inline {
            Some(value) if value == "false" => self.words.retain(|earlier| earlier != name),
            Some(value) if value != "true" => self.words.push(joined(name, value)),
            _ => self.words.push(name.into()),
        }
    }

    fn push_foreign(&mut self, name: &str, takes: Takes, meaning: Meaning, values: Vec<OsString>) {
        let texts: Vec<_> = values.iter().map(|value| value.to_string_lossy().into_owned()).collect();
        let mut refuse = |advice: &str| self.refusals.push((name.into(), advice.into()));
        let ours: Vec<OsString> = match meaning {
            _ if takes == Takes::Nothing && texts == ["false"] => {
                match look_up(&name.replacen("--", "--no-", 1)) {
                    Some((takes, opposite)) => return self.push_foreign(name, takes, opposite, Vec::new()),
                    None => return,
                }
            }
            Meaning::Needless => return,
            Meaning::Ignored(reason) => return self.warnings.push(format!("`{name}` is ignored: {reason}")),
            Meaning::Refused(neutral, _) if texts.first().is_some_and(|text| neutral.contains(&&**text)) => {
                return;
            }
            Meaning::Refused(_, advice) => return refuse(advice),
            Meaning::Stands(flags) => flags.iter().map(Into::into).collect(),
            _ if values.is_empty() => return refuse("it needs a value"),
            Meaning::Same(flag) => {
                values.into_iter().map(|value| joined(&format!("--{flag}"), value)).collect()
            }
            Meaning::Converted(convert, _) => {
                match texts.iter().map(|text| convert(text)).collect::<Result<Vec<_>, _>>() {
                    Ok(flags) => flags.concat().into_iter().map(Into::into).collect(),
                    Err(advice) => return refuse(&advice),
                }
            }
        };
        let said: Vec<_> = ours.iter().map(|flag| flag.to_string_lossy().replacen('=', " ", 1)).collect();
        let typed: Vec<_> = texts.iter().map(|text| format!("{name} {text}")).collect();
        if said != typed {
            let typed = if typed.is_empty() { name.into() } else { typed.join(" ") };
            let meant = if said.is_empty() { "the default".into() } else { format!("`{}`", said.join(" ")) };
            self.remarks.push(crate::observe::logs::printable(&format!("`{typed}` is taken as {meant}")));
        }
        self.words.extend(ours);
    }

    fn refusal(&self) -> Option<Failure> {
        let causes =
            self.refusals.iter().map(|(name, advice)| format!("`{name}` cannot be honoured: {advice}"));
        let failure = Failure::new(Name::ArgumentValidation, Vec::from_iter(causes).join("; "))
            .with_hint("docs/flags.md lists each flag of vLLM's and llama.cpp's")
            .with(|facts| facts.status = 2);
        (!self.refusals.is_empty()).then_some(failure)
    }
}

/// The flag reference's table.
pub fn rows() -> String {
    let row = |(names, _, meaning): &(&str, Takes, Meaning)| {
        let treatment = match meaning {
            Meaning::Same(flag) => format!("`--{flag}`"),
            Meaning::Converted(_, description) => (*description).into(),
            Meaning::Stands(flags) => format!("`{}`", flags.join(" ").replace('=', " ")),
            Meaning::Needless => "Not needed".into(),
            Meaning::Ignored(reason) => format!("Ignored, with a warning: {reason}"),
            Meaning::Refused([], advice) => format!("Refused: {advice}"),
            Meaning::Refused(neutral, advice) => {
                format!("Refused unless it is `{}`: {advice}", neutral.join("`, `"))
            }
        };
        format!("| `{}` | {treatment} |\n", names.replace(' ', "`, `"))
    };
    FLAGS.iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(line: &str) -> Result<String, String> {
        let ours = super::super::serve_flags(clap::Command::new("serve"));
        let done = translate(line.split(' ').map(Into::into).collect(), &ours, true);
        Ok(done.map_err(|failure| failure.cause.clone())?.words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn flags_and_values_become_ours() {
        let cases = [
            (
                "M -tp 2 --max_model_len=32K --dtype auto",
                "--model-id=M --num-shard=2 --max-total-tokens=32768",
            ),
            ("--served-model-name a M", "--served-model-name=a --model-id=M"),
            (
                "M --served-model-name a b -p 1",
                "--model-id=M --served-model-name=a --served-model-name=b -p=1",
            ),
            ("M --api-key -tp --offload --offload=false", "--model-id=M --api-key=-tp"),
            ("M --enable-prefix-caching=false -pp 1", "--model-id=M --prefix-caching=false"),
            (
                "M --speculative-config.method mtp --speculative-config.num_speculative_tokens=3",
                "--model-id=M --speculate=3",
            ),
            ("-m M.gguf -c 0 -ngl 99 -fa --jinja", "--model-id=M.gguf"),
        ];
        for (line, ours) in cases {
            assert_eq!(translated(line).unwrap(), ours);
        }
    }

    #[test]
    fn every_flag_that_is_refused_is_named_at_once_and_no_secret_is() {
        let cause = translated("M -dp 8 --hf-token secret --tensor-parallel-size").unwrap_err();
        assert!(
            ["`-dp`", "`--hf-token`", "needs a value"].iter().all(|part| cause.contains(part)),
            "{cause}"
        );
        assert!(!cause.contains("secret"));
    }

    #[test]
    fn every_alias_names_a_flag_of_ours() {
        let ours = super::super::serve_flags(clap::Command::new("serve"));
        for (names, _, meaning) in FLAGS {
            if let Meaning::Same(flag) = meaning {
                assert!(ours.get_arguments().any(|own| own.get_long() == Some(flag)), "{names}");
            }
        }
    }
}
