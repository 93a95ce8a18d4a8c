//! The manual's page of flags, made from their definitions.

use std::fmt::Write;

use clap::{Arg, Command};

use super::{command, tgi_flags, vllm};

const INTRO: &str = "# Flags

This page is the output of `shardline manual`. A flag wins over its environment variable, and an empty variable is
unset. In a variable, a switch is `true` or `false`. `LOG_LEVEL` sets how much is logged.
";

pub fn page() -> String {
    let (mut page, mut heading, mut command) = (INTRO.to_owned(), None, command::with_flags(Command::new("shardline")));
    command.build();
    for arg in command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_help_heading().is_some()) {
        if std::mem::replace(&mut heading, arg.get_help_heading()) != heading {
            let title = heading.unwrap_or_default();
            let _ = write!(page, "\n## {title}\n\n| Flag | Variable | Meaning | Default |\n|---|---|---|---|\n");
        }
        page += &row(arg);
    }
    page += "\n## vLLM's flags\n\n[Moving from vLLM](vllm.md) has the rules.\n\n| Name | What happens |\n|---|---|\n";
    page.extend(vllm::descriptions().map(|(names, handling)| format!("| {names} | {handling} |\n")));
    page += "\n## TGI's other flags and variables\n\n| Name | What happens |\n|---|---|\n";
    tgi_flags::descriptions().fold(page, |page, (name, handling)| page + &format!("| `{name}` | {handling} |\n"))
}

fn row(arg: &Arg) -> String {
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let (meaning, told) = help.split_once("[default: ").unwrap_or((&help, ""));
    let (mut usage, mut default) =
        (format!("--{}", arg.get_long().unwrap_or_default()), told.trim_end_matches(']').into());
    if arg.get_action().takes_values() {
        let values = arg.get_possible_values();
        let choices: Vec<_> =
            values.iter().filter(|value| !value.is_hide_set()).map(|value| value.get_name()).collect();
        let name = arg.get_value_names().into_iter().flatten().map(ToString::to_string).collect();
        usage += &format!(" {}", if choices.is_empty() { name } else { choices.join("\\|") });
        default = arg.get_default_values().first().map_or(default, |value| value.to_string_lossy());
    }
    format!("| `{usage}` | `{}` | {} | {default} |\n", arg.get_env().unwrap_or_default().display(), meaning.trim())
}
