//! The settings of each model of `--models`. The command line's flags count for all, and a table's overrule them.

use super::{
    Settings, definition,
    flags::ServeFlags,
    foreign::{self, Translation},
    inert, models_file, serve_flags,
    settings::invalid,
    start_log, usage,
};
use crate::failure::Failure;
use clap::FromArgMatches;
use std::{collections::HashSet, ffi::OsString};

/// `command` is `serve` or `check`. It also gives whether `check` has `--json`.
pub fn settings(command: &str, common: &Translation, path: &str) -> Result<(Vec<Settings>, bool), Failure> {
    if common.value_of("model-id").is_some() || common.value_of("served-model-name").is_some() {
        return Err(invalid("`--models` names every model, so the command line may name none"));
    }
    let ours = serve_flags(clap::Command::new("serve"));
    let parse = |words: &[OsString]| {
        let start = ["shardline", command].map(OsString::from);
        let matches = definition().try_get_matches_from(start.iter().chain(words)).map_err(usage)?;
        Ok::<_, Failure>(matches.subcommand().expect("one was given").1.clone())
    };
    // The command line's own faults are not those of the first table.
    let matches = parse(&[&["--model-id=any".into()], &common.words[..]].concat())?;
    start_log(&matches, None)?;
    common.log();

    let (mut all, mut names) = (Vec::new(), HashSet::new());
    for (name, table) in models_file::read(path)? {
        let read = || {
            let own = foreign::translate(table.clone(), &ours, false)?;
            own.log();
            let is_given = |flag: &&str| {
                own.value_of(flag).is_some() || own.words.iter().any(|word| *word == *format!("--{flag}"))
            };
            if let Some(flag) = models_file::SERVER_FLAGS.into_iter().find(is_given) {
                let cause = format!("`{flag}` is the whole server's");
                return Err(invalid(cause).with_hint(format!("Give `--{flag}` on the command line")));
            }
            let named = [format!("--model-id={name}").into(), format!("--served-model-name={name}").into()];
            let words = [&named[..], &common.words, &table].concat();
            let matches = parse(&foreign::translate(words, &ours, false)?.words)?;
            inert::judge(&matches)?;
            let flags = ServeFlags::from_arg_matches(&matches).map_err(usage)?;
            refuse_what_needs_one_model(&flags)?;
            Settings::try_from(flags)
        };
        let settings = read().map_err(|failure| {
            failure.with(|facts| {
                facts.cause = format!("in `[{}]` of `--models`, {}", name.escape_debug(), facts.cause)
            })
        })?;
        let own: HashSet<_> =
            settings.options.served_names.iter().chain(&settings.options.adapter_names).collect();
        if let Some(taken) = own.into_iter().find(|&name| !names.insert(name.clone())) {
            return Err(invalid(format!("`--models` has the name `{}` twice", taken.escape_debug())));
        }
        all.push(settings);
    }
    Ok((all, command == "check" && matches.get_flag("json")))
}

fn refuse_what_needs_one_model(flags: &ServeFlags) -> Result<(), Failure> {
    let given = [
        ("--nnodes", flags.nnodes > 1),
        ("--shards-only", flags.shards_only),
        ("--shard-uds-path", flags.shard_uds_path.is_some()),
        ("--allow-runtime-lora", flags.allow_runtime_lora),
    ];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => Err(invalid(format!("`{flag}` is for a server of one model"))),
        None => Ok(()),
    }
}
