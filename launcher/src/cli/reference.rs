//! Writes `docs/flags.md` from the definition that the binary parses with.

use super::{foreign, inert};
use clap::{Arg, Command};

const INTRODUCTION: &str = "\
# Flags

`make flags` writes this page from the binary. A flag beats its variable, and an empty variable counts as unset. A
switch's variable is `true`, `false`, `1` or `0`. `serve`, `check` and `generate` take all the flags in the first
sections, and a bare word after one of them is `--model-id`.
";

pub fn markdown(definition: &Command) -> String {
    let shown = |command: &Command| -> Vec<Arg> {
        command.get_arguments().filter(|flag| !flag.is_hide_set()).cloned().collect()
    };
    let (serving, mut page, mut headings) = (shown(definition), INTRODUCTION.to_owned(), Vec::new());
    for heading in serving.iter().filter_map(Arg::get_help_heading) {
        if !headings.contains(&heading) {
            headings.push(heading);
            page += &table(heading, serving.iter().filter(|flag| flag.get_help_heading() == Some(heading)));
        }
    }
    for command in definition.get_subcommands().filter(|command| !command.is_disable_help_flag_set()) {
        let own: Vec<_> =
            shown(command).into_iter().filter(|flag| flag.get_help_heading().is_none()).collect();
        if !own.is_empty() {
            page += &table(&format!("`{}`", command.get_name()), own.iter());
        }
    }
    page + "\n## Refused and ignored\n\n| Flag or variable | Treatment |\n|---|---|\n"
        + &inert::rows()
        + "\n## vLLM's and llama.cpp's\n\n| Flag | Here |\n|---|---|\n"
        + &foreign::rows()
}

fn table<'a>(heading: &str, flags: impl Iterator<Item = &'a Arg>) -> String {
    let header = format!("\n## {heading}\n\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n");
    flags.fold(header, |table, flag| table + &row(flag))
}

fn row(flag: &Arg) -> String {
    let choices: Vec<_> = flag
        .get_possible_values()
        .iter()
        .filter(|value| !value.is_hide_set())
        .map(|value| value.get_name().to_owned())
        .collect();
    let value = match flag.get_value_names() {
        _ if !flag.get_action().takes_values() => None,
        _ if !choices.is_empty() => Some(choices.join("\\|")),
        names => names.map(|names| names[0].to_string()),
    };
    let names = [
        flag.get_short().map(|short| format!("-{short},")),
        flag.get_long().map(|long| format!("--{long}")),
        value,
    ];
    let name = names.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let variable = flag.get_env().map(|name| format!("`{}`", name.display())).unwrap_or_default();
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let (meaning, default) = match (help.split_once(" [default: "), flag.get_default_values()) {
        (Some((meaning, default)), _) => (meaning, default.trim_end_matches(']').to_owned()),
        (None, [default]) => (&*help, format!("`{}`", default.display())),
        _ => (&*help, String::new()),
    };
    format!("| `{name}` | {variable} | {default} | {meaning} |\n")
}
