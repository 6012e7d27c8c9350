//! Runs `products` once for each configuration, each in a process of its own under a time limit, so
//! that a kernel which hangs costs only its own turn.

use crate::Result;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Options {
    /// Tiles, as ROWSxCOLS [default: the planner's]
    #[arg(long, value_delimiter = ',')]
    tiles: Vec<String>,
    /// Numbers of stages [default: the planner's]
    #[arg(long, value_delimiter = ',')]
    stages: Vec<String>,
    /// Numbers of slices [default: the planner's]
    #[arg(long, value_delimiter = ',')]
    slices: Vec<String>,
    /// The seconds that each configuration may take
    #[arg(long, default_value = "30")]
    limit: u64,
    /// The options of `products`
    #[arg(last = true)]
    products: Vec<String>,
}

/// Each way to add one of `values` of an option to each of `configurations`.
fn with(configurations: Vec<String>, option: &str, values: &[String]) -> Vec<String> {
    let each = |start: &String| {
        values
            .iter()
            .map(|value| format!("{start} {option} {}", value.replace('x', " ")))
            .collect::<Vec<_>>()
    };
    if values.is_empty() { configurations } else { configurations.iter().flat_map(each).collect() }
}

pub fn run(options: &Options) -> Result {
    let choices =
        [("--tile", &options.tiles), ("--stages", &options.stages), ("--slices", &options.slices)];
    for configuration in choices
        .into_iter()
        .fold(vec![String::new()], |all, (option, values)| with(all, option, values))
    {
        println!("\n##{configuration}");
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .arg("products")
            .args(&options.products)
            .args(configuration.split_whitespace())
            .stdin(Stdio::null())
            .spawn()?;
        let deadline = Instant::now() + Duration::from_secs(options.limit);
        while child.try_wait()?.is_none() {
            if Instant::now() > deadline {
                println!("stopped after {} s", options.limit);
                child.kill()?;
                child.wait()?;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}
