//! Tables, sizes, progress and JSON.

use crate::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::{ErrorKind, Write};

/// Prints a line. A reader that has gone, as `head` does, is not an error.
pub fn print(text: impl std::fmt::Display) -> Result {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write the report: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Prints a line on standard error. If that fails, the exit code is all that can be told.
pub fn complain(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(text));
}

pub fn print_json(report: &impl serde::Serialize) -> Result {
    print(serde_json::to_string_pretty(report)?)
}

/// Text from a file or a driver, with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    let escaped = |c: char| {
        if matches!(c, '"' | '\'' | '\\') { c.to_string() } else { c.escape_debug().to_string() }
    };
    text.chars().map(escaped).collect()
}

/// Lays out rows under a header. A header that starts with `>` right-aligns its column.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let titles = header.iter().map(|title| title.trim_start_matches('>').to_owned()).collect();
    let cells = rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect());
    let rows: Vec<Vec<String>> = std::iter::once(titles).chain(cells).collect();
    let widths: Vec<_> = (0..header.len())
        .map(|col| rows.iter().map(|row| row[col].chars().count()).max().unwrap_or(0))
        .collect();
    let line = |row: &Vec<String>| {
        let pad = |((cell, &width), title): ((&String, &usize), &&str)| {
            // A format's own padding panics past 65,535.
            let spaces = " ".repeat(width - cell.chars().count());
            if title.starts_with('>') { spaces + cell } else { format!("{cell}{spaces}") }
        };
        row.iter()
            .zip(&widths)
            .zip(header)
            .map(pad)
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

/// A bar on standard error, if that is a terminal.
pub fn progress(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {wide_msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// For each vendor's driver that this build cannot use, the command that would.
pub fn driver_hints(command: &str) -> Vec<String> {
    let hint = |feature| {
        format!(
            "A {feature} driver is installed. To use it: cargo run --release --features {feature} -- {command}"
        )
    };
    lowbit::unused_drivers().into_iter().map(|driver| hint(driver.feature)).collect()
}
