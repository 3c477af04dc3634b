//! Which variables stand in for flags, and how a failure names the one that it came from.

use crate::failure::Failure;
use clap::{
    Arg,
    error::{ContextKind, ErrorKind},
};
use std::{collections::BTreeSet, env};
use tracing::info;

/// For a Service named `master`, Kubernetes sets `MASTER_PORT=tcp://10.0.0.1:80` in every pod of its namespace.
/// Docker's links do the same.
pub fn is_service_link(argument: &Arg) -> bool {
    let value = argument.get_env().filter(|name| name.as_encoded_bytes().ends_with(b"PORT")).map(env::var);
    let Some(Ok(value)) = value else { return false };
    value.split_once("://").is_some_and(|(protocol, _)| ["tcp", "udp", "sctp"].contains(&protocol))
}

/// `command` is one that still has these variables.
pub fn log_service_links(command: &clap::Command) {
    for name in command.get_arguments().filter(|argument| is_service_link(argument)).filter_map(Arg::get_env)
    {
        info!("The variable `{}` is ignored: it holds a Kubernetes Service's address", name.display());
    }
}

/// A flag that the command line leaves to a variable that is set.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Setting {
    flag: String,
    variable: String,
}

pub struct Variables(BTreeSet<Setting>);

impl Variables {
    /// It looks at the words of the command line itself, since they may be past parsing.
    pub fn of(command: &clap::Command) -> Self {
        let words: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
        let is_typed = |argument: &Arg| {
            let longs = argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
            let longs: Vec<_> = longs.map(|long| format!("--{long}")).collect();
            words.iter().any(|word| {
                longs.iter().any(|long| word.split('=').next() == Some(long))
                    || argument.get_short().is_some_and(|short| word.starts_with(&format!("-{short}")))
            })
        };
        let arguments = command.get_subcommands().chain([command]).flat_map(clap::Command::get_arguments);
        let settings = arguments.filter(|argument| !is_typed(argument)).filter_map(|argument| {
            let variable = argument.get_env().filter(|name| env::var_os(name).is_some())?.to_str()?.into();
            Some(Setting { flag: format!("--{}", argument.get_long()?), variable })
        });
        Self(settings.collect())
    }

    /// The parser's complaint, with the variable in place of the flag if the value came from there.
    pub fn reword(&self, error: &clap::Error, cause: &str) -> String {
        let argument = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let is_garbled = |setting: &&Setting| env::var(&setting.variable).is_err();
        match error.kind() {
            ErrorKind::InvalidUtf8 if let Some(setting) = self.0.iter().find(is_garbled) => {
                format!("the variable `{}` is not valid UTF-8", setting.variable)
            }
            ErrorKind::InvalidValue | ErrorKind::ValueValidation
                if let Some(setting) =
                    self.0.iter().find(|each| argument.split(' ').next() == Some(&each.flag)) =>
            {
                cause.replacen(&format!("'{argument}'"), &format!("the variable `{}`", setting.variable), 1)
            }
            _ => cause.into(),
        }
    }

    /// Where the cause names a flag that nobody typed, it names the flag's variable too.
    pub fn name_in(&self, failure: Failure) -> Failure {
        failure.with(|facts| {
            for Setting { flag, variable } in &self.0 {
                let start = ["`", " "].iter().find_map(|next| facts.cause.find(&format!("`{flag}{next}")));
                let end = start.and_then(|start| Some(start + 2 + facts.cause[start + 1..].find('`')?));
                if let Some(end) = end.filter(|_| !facts.cause.contains(&format!("`{variable}`"))) {
                    facts.cause.insert_str(end, &format!(" (from the variable `{variable}`)"));
                }
            }
        })
    }
}
