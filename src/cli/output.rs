//! Writing to a terminal or a pipe.

use std::{
    env,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use comfy_table::{Table, presets};
use serde::Serialize;

use super::args::Output;

#[derive(Clone, Copy, PartialEq)]
pub enum Tone {
    Good = 32,
    Warn = 33,
    Bad = 31,
    Accent = 34,
    Dim = 2,
    Bold = 1,
}

pub fn wants_colour(is_terminal: bool) -> bool {
    is_terminal && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

#[derive(Clone, Copy)]
pub struct Style {
    colour: bool,
}

impl Style {
    pub fn of_stdout() -> Self {
        Self {
            colour: wants_colour(io::stdout().is_terminal()),
        }
    }

    pub fn paint(self, tone: Tone, text: &str) -> String {
        if self.colour && !text.is_empty() {
            format!("\x1b[{}m{}\x1b[0m", tone as u8, plain(text))
        } else {
            plain(text)
        }
    }
}

/// Text from PVE or Kubernetes must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Aligned columns, a line for each row.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(
        rows.into_iter()
            .map(|row| Vec::from_iter(row.iter().map(|cell| plain(cell)))),
    );
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// A reader that has gone away, such as `head`, is no failure.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// One line on standard output.
pub fn say(line: &str) -> io::Result<()> {
    print(&(plain(line) + "\n"))
}

/// Where a command tells of its progress. With `-o json`, standard output is for the result alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Voice {
    Stdout,
    Stderr,
}

impl Voice {
    pub fn say(self, line: &str) -> io::Result<()> {
        match self {
            Self::Stdout => say(line)?,
            Self::Stderr => note(line),
        }
        Ok(())
    }
}

pub fn exit_code(is_success: bool) -> ExitCode {
    if is_success {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// One line on standard error.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(line));
}

/// As one stream of YAML, for `kubectl apply`.
pub fn manifests(objects: &[serde_json::Value]) -> anyhow::Result<()> {
    for object in objects {
        print(&format!("---\n{}", serde_saphyr::to_string(object)?))?;
    }
    Ok(())
}

pub fn emit<T: Serialize>(value: &T, format: Output, table: impl FnOnce(Style) -> Vec<String>) -> anyhow::Result<()> {
    Ok(print(&render(value, format, table)?)?)
}

pub fn render<T: Serialize>(
    value: &T,
    format: Output,
    table: impl FnOnce(Style) -> Vec<String>,
) -> anyhow::Result<String> {
    Ok(match format {
        Output::Table => table(Style::of_stdout()).join("\n") + "\n",
        Output::Json => serde_json::to_string_pretty(value)? + "\n",
        Output::Yaml => serde_saphyr::to_string(value)?,
    })
}
