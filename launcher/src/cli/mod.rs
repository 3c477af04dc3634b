//! From the command line to one validated [`Command`].

mod adapters;
mod cluster;
mod flags;
mod foreign;
mod generate;
mod host;
mod inert;
mod models_file;
mod quantize;
mod reference;
mod settings;
mod several;
mod tgi_server;
mod variables;

use crate::{
    failure::{Failure, Name},
    observe::logs,
    proto::control::{ModelSource, QuantizeJob},
};
use clap::{
    Arg, ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, builder::Resettable,
    value_parser,
};
use flags::{HubFlags, ServeFlags};
pub use generate::BatchFiles;
use quantize::QuantizeFlags;
pub use settings::Settings;
use std::{ffi::OsString, path::Path};
use tgi_server::Translation;
use tracing::{info, warn};
use variables::Variables;

pub enum Command {
    Serve(Settings),
    ServeSeveral(Vec<Settings>),
    CheckSeveral {
        models: Vec<Settings>,
        json: bool,
    },
    Check {
        settings: Settings,
        json: bool,
    },
    Generate {
        settings: Settings,
        files: BatchFiles,
    },
    DownloadWeights(ModelSource),
    Quantize(QuantizeJob),
    Print(String),
    /// Until a signal comes.
    Wait,
    /// This Python module takes the launcher's place, with these arguments.
    Python(&'static str, Vec<OsString>),
}

pub fn parse() -> Result<Command, Failure> {
    let program = std::env::args_os().next().unwrap_or_default();
    // `text-generation-launcher` needs nothing, since Shardline has the same flags.
    if Path::new(&program).file_name() != Some(tgi_server::NAME.as_ref()) {
        return own_command(program, std::env::args_os().skip(1).collect());
    }
    let Translation { arguments, log_level, warning } =
        tgi_server::Command::try_parse().map_err(usage)?.translate();
    let Some(arguments) = arguments else {
        logs::start(false, None);
        info!("The process with RANK 0 runs every shard, so this one only waits for a signal");
        return Ok(Command::Wait);
    };
    let matches = definition().try_get_matches_from([program].into_iter().chain(arguments)).map_err(usage)?;
    command(&matches, log_level).inspect(|_| warning.iter().for_each(|warning| warn!("{warning}")))
}

fn own_command(program: OsString, mut words: Vec<OsString>) -> Result<Command, Failure> {
    let definition = definition();
    let first = words.first().map_or("-".into(), |word| word.to_string_lossy().into_owned());
    let named =
        definition.find_subcommand(&first).filter(|_| ["serve", "check", "generate"].contains(&&*first));
    if named.is_none() && !first.starts_with('-') {
        return command(
            &definition.try_get_matches_from([program].into_iter().chain(words)).map_err(usage)?,
            None,
        );
    }
    let start: Vec<_> = [program].into_iter().chain(words.drain(..usize::from(named.is_some()))).collect();
    let mut translation = foreign::translate(words, named.unwrap_or(&definition), named.is_some())?;
    if first != "generate" {
        translation.adopt_key_variable();
    }
    if let Some(path) = translation.value_of("models") {
        return match &*first {
            "generate" => Err(settings::invalid("`generate` runs one model, so it does not take `--models`")),
            "check" => several::settings("check", &translation, &path)
                .map(|(models, json)| Command::CheckSeveral { models, json }),
            _ => several::settings("serve", &translation, &path)
                .map(|(models, _)| Command::ServeSeveral(models)),
        };
    }
    let matches = definition.try_get_matches_from(start.iter().chain(&translation.words)).map_err(usage)?;
    let command = command(&matches, None);
    translation.log();
    command
}

/// Where a failure's cause names a flag whose value came from a variable, it names that variable too.
pub fn name_variables(failure: Failure) -> Failure {
    Variables::of(&definition()).name_in(failure)
}

fn command(matches: &ArgMatches, log_level: Option<String>) -> Result<Command, Failure> {
    match matches.subcommand() {
        Some((name @ ("bench" | "selftest"), matches)) => {
            let arguments = matches.get_many("arguments").into_iter().flatten().cloned().collect();
            Ok(Command::Python(
                if name == "bench" { "shardline.bench" } else { "shardline.selftest" },
                arguments,
            ))
        }
        Some(("quantize", matches)) => {
            let flags = QuantizeFlags::from_arg_matches(matches).map_err(usage)?;
            logs::start(flags.hub.json_output, flags.logger_level.clone());
            flags.into_job().map(Command::Quantize)
        }
        Some(("flag-reference", _)) => Ok(Command::Print(reference::markdown(&definition()))),
        Some(("download-weights", matches)) => {
            let hub = HubFlags::from_arg_matches(matches).map_err(usage)?;
            logs::start(hub.json_output, log_level);
            let model_id = matches.get_one::<String>("model").expect("it is required");
            Ok(Command::DownloadWeights(settings::model_source(model_id, &hub)))
        }
        Some(("check", matches)) => {
            Ok(Command::Check { settings: settings(matches, log_level)?, json: matches.get_flag("json") })
        }
        Some(("generate", matches)) => {
            let settings = settings(matches, log_level)?;
            if settings.options.shards_only || settings.grpc_address.is_some() {
                let cause = "`generate` serves nobody, so it takes neither `--shards-only` nor `--grpc-port`";
                return Err(Failure::new(Name::ArgumentValidation, cause));
            }
            if settings.policy.sleep_after.is_some() {
                return Err(settings::invalid(
                    "`generate` is never idle, so it does not take `--sleep-after`",
                ));
            }
            if settings.is_worker() {
                let cause = "`generate` runs on the host with `--node-rank 0`, and `serve` on the others";
                return Err(Failure::new(Name::ArgumentValidation, cause));
            }
            Ok(Command::Generate { settings, files: BatchFiles::from_arg_matches(matches).map_err(usage)? })
        }
        Some((_, matches)) => settings(matches, log_level).map(Command::Serve),
        None => settings(matches, log_level).map(Command::Serve),
    }
}

fn settings(matches: &ArgMatches, log_level: Option<String>) -> Result<Settings, Failure> {
    let flags = start_log(matches, log_level)?;
    inert::judge(matches)?;
    flags.try_into()
}

fn start_log(matches: &ArgMatches, log_level: Option<String>) -> Result<ServeFlags, Failure> {
    let flags = ServeFlags::from_arg_matches(matches).map_err(usage)?;
    logs::start(flags.hub.json_output, log_level);
    if flags.env {
        host::log();
    }
    variables::log_service_links(&serve_flags(clap::Command::new("serve")));
    Ok(flags)
}

fn serve_flags(command: clap::Command) -> clap::Command {
    ServeFlags::augment_args(command).args(inert::arguments())
}

fn definition() -> clap::Command {
    let named = clap::Command::new;
    let serving = |command| tidy(serve_flags(command));
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print every finding as JSON");
    let model = Arg::new("model").value_name("MODEL_ID").required(true).help("A hub id");
    let passed_on =
        Arg::new("arguments").num_args(0..).allow_hyphen_values(true).value_parser(value_parser!(OsString));
    serving(named("shardline"))
        .version(env!("CARGO_PKG_VERSION"))
        .about("Serves a language model across one or more devices")
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .subcommand(
            serving(named("serve"))
                .about("Serve a model (the default)")
                .override_usage("shardline serve <MODEL | --models FILE> [OPTIONS]"),
        )
        .subcommand(
            serving(named("check").arg(json)).about("Say whether `serve` would start, from headers alone"),
        )
        .subcommand(
            serving(BatchFiles::augment_args(named("generate")))
                // It serves nobody, so the variable is not meant for it.
                .mut_arg("api_key", |argument| argument.env(Resettable::Reset))
                .about("Answer a file of requests or of prompts"),
        )
        .subcommand(
            tidy(QuantizeFlags::augment_args(named("quantize")))
                .about("Write a GPTQ or AWQ checkpoint, one layer at a time"),
        )
        .subcommand(named("flag-reference").hide(true))
        .subcommand(
            tidy(HubFlags::augment_args(named("download-weights").arg(model)))
                .about("Fetch a hub model ahead of time"),
        )
        .subcommand(
            named("selftest")
                .arg(passed_on.clone())
                .disable_help_flag(true)
                .about("Check and time this host's kernels, with no model or network"),
        )
        .subcommand(
            named("bench")
                .arg(passed_on)
                .disable_help_flag(true)
                .about("Load-test an OpenAI-compatible server"),
        )
}

/// A repeated flag's last value wins, and an empty variable, as compose files leave them, counts as unset.
/// An empty `API_KEY` stays, to be refused: a secret that failed to arrive must not open the server.
/// A service link counts as unset too.
fn tidy(command: clap::Command) -> clap::Command {
    command.args_override_self(true).mut_args(|argument| {
        let is_empty = argument.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
        let takes_value = argument.get_action().takes_values();
        let is_unset = (is_empty && argument.get_id() != "api_key") || variables::is_service_link(&argument);
        if is_unset { argument.env(Resettable::Reset) } else { argument }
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
    let commands = definition().subcommands(tgi_server::Command::command().get_subcommands().cloned());
    let cause = Variables::of(&commands).reword(&error, cause.trim_start_matches("error: "));
    Failure::new(Name::ArgumentValidation, cause)
        .with_hint(tip.unwrap_or("`shardline --help` lists the commands and flags"))
        .with(|facts| facts.status = 2)
}

#[test]
fn the_definition_is_consistent() {
    definition().debug_assert();
    tgi_server::Command::command().debug_assert();
}
