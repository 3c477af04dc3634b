//! From the command line to one validated [`Command`].

mod flags;
mod inert;
mod settings;

use crate::{
    failure::{Failure, Name},
    logging,
    proto::control::ModelSource,
};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, builder::Resettable, value_parser};
use flags::{HubFlags, ServeFlags};
pub use settings::Settings;
use std::ffi::OsString;

pub enum Command {
    Serve(Settings),
    Check {
        settings: Settings,
        json: bool,
    },
    DownloadWeights(ModelSource),
    /// The arguments go to `python -m shardline.bench`.
    Bench(Vec<OsString>),
}

pub fn parse() -> Result<Command, Failure> {
    let matches = definition().try_get_matches().map_err(usage)?;
    match matches.subcommand() {
        Some(("bench", matches)) => {
            Ok(Command::Bench(matches.get_many("arguments").into_iter().flatten().cloned().collect()))
        }
        Some(("download-weights", matches)) => {
            let hub = HubFlags::from_arg_matches(matches).map_err(usage)?;
            logging::start(hub.json_output);
            let model_id = matches.get_one::<String>("model").expect("it is required");
            Ok(Command::DownloadWeights(settings::model_source(model_id, &hub)))
        }
        Some(("check", matches)) => {
            Ok(Command::Check { settings: settings(matches)?, json: matches.get_flag("json") })
        }
        Some((_, matches)) => settings(matches).map(Command::Serve),
        None => settings(&matches).map(Command::Serve),
    }
}

fn settings(matches: &ArgMatches) -> Result<Settings, Failure> {
    let flags = ServeFlags::from_arg_matches(matches).map_err(usage)?;
    logging::start(flags.hub.json_output);
    inert::judge(matches)?;
    flags.try_into()
}

fn definition() -> clap::Command {
    let named = clap::Command::new;
    let serving = |command| tidy(ServeFlags::augment_args(command).args(inert::arguments()));
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print every finding as JSON");
    let model = Arg::new("model").value_name("MODEL_ID").required(true).help("A hub id");
    let passed_on =
        Arg::new("arguments").num_args(0..).allow_hyphen_values(true).value_parser(value_parser!(OsString));
    serving(named("shardline"))
        .version(env!("CARGO_PKG_VERSION"))
        .about("Serves a language model across one or more devices")
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .subcommand(serving(named("serve")).about("Serve a model (the default)"))
        .subcommand(
            serving(named("check").arg(json)).about("Say whether `serve` would start, from headers alone"),
        )
        .subcommand(
            tidy(HubFlags::augment_args(named("download-weights").arg(model)))
                .about("Fetch a hub model ahead of time"),
        )
        .subcommand(
            named("bench")
                .arg(passed_on)
                .disable_help_flag(true)
                .about("Load-test an OpenAI-compatible server"),
        )
}

/// A repeated flag's last value wins, and an empty variable, as compose files leave them, counts as unset.
fn tidy(command: clap::Command) -> clap::Command {
    command.args_override_self(true).mut_args(|argument| {
        let is_empty = argument.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
        let takes_value = argument.get_action().takes_values();
        if is_empty { argument.env(Resettable::Reset) } else { argument }
            .hide_env_values(takes_value)
            .allow_negative_numbers(takes_value)
    })
}

fn usage(error: clap::Error) -> Failure {
    if !error.use_stderr() {
        error.exit();
    }
    let text = error.to_string();
    let (cause, rest) = text.split_once("\n\n").unwrap_or((&text, ""));
    let tip = rest.lines().find_map(|line| line.trim().strip_prefix("tip: "));
    Failure::new(Name::ArgumentValidation, cause.trim_start_matches("error: "))
        .with_hint(tip.unwrap_or("`shardline --help` lists the commands and flags"))
        .with(|facts| facts.status = 2)
}

#[test]
fn the_definition_is_consistent() {
    definition().debug_assert();
}
