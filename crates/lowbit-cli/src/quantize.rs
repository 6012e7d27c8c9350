//! `lowbit quantize`: its arguments, and commands that differ a little from them.

mod report;

use crate::files::{Destination, INPUT_HELP, left_out};
use crate::{Common, Result};
use lowbit::SchemeError;
use lowbit::{DType, ScaleRule, Scheme};
use lowbit_checkpoint::{Checkpoint, Error, Layout, Loader, QuantizeOptions};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "IN", help = INPUT_HELP)]
    input: PathBuf,
    #[command(flatten)]
    destination: Destination,
    /// fp8-tensor, fp8-row, fp8-group, fp8-block, mxfp8, mxfp6, mxfp4 or nvfp4. Repeat it as
    /// PATTERN=SCHEME to give some matrices another
    #[arg(long, required = true, value_name = "[PATTERN=]SCHEME", value_parser = scheme_for_pattern)]
    scheme: Vec<(Option<String>, Scheme)>,
    /// The format of the codes, where no pattern gives the scheme [default: the scheme's]
    #[arg(long, value_name = "FORMAT")]
    element: Option<DType>,
    /// floor, ceil, rceil or even, where no pattern gives the scheme
    #[arg(long)]
    scale_rule: Option<ScaleRule>,
    /// Where the model must run: transformers, vllm or lowbit. Can be repeated [default: the first two
    /// if it is right in both, and else lowbit]
    #[arg(long = "for", value_name = "LOADER", value_delimiter = ',')]
    loaders: Vec<Loader>,
    /// Announce dynamic FP8 activations, so that vLLM uses its FP8 instructions
    #[arg(long)]
    activations: bool,
    /// compressed-tensors, deepseek, gpt-oss or lowbit [default: the first that the loaders take]
    #[arg(long)]
    layout: Option<Layout>,
    /// Also take the matrices whose names contain this text, or match it if it has wildcards
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Leave such matrices as they are
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    #[command(flatten)]
    common: Common,
}

fn scheme_for_pattern(text: &str) -> Result<(Option<String>, Scheme), SchemeError> {
    let (pattern, name) = text.rsplit_once('=').map_or((None, text), |(it, name)| (Some(it), name));
    Ok((pattern.map(String::from), name.parse()?))
}

impl Options {
    /// The scheme that is given with no pattern, before `--element` and `--scale-rule` change it.
    fn preset(&self) -> Result<Scheme> {
        let mut plain = self.scheme.iter().filter(|(pattern, _)| pattern.is_none());
        match (plain.next(), plain.next()) {
            (Some(&(_, scheme)), None) => Ok(scheme),
            _ => {
                Err("give exactly one --scheme with no pattern, for the layers that match none"
                    .into())
            }
        }
    }

    fn for_library(&self) -> Result<QuantizeOptions> {
        let preset = self.preset()?;
        let scheme = self.element.map_or(Ok(preset), |it| preset.with_element(it))?;
        let by_pattern = self.scheme.iter().filter_map(|(it, scheme)| Some((it.clone()?, *scheme)));
        Ok(QuantizeOptions {
            scheme: self.scale_rule.map_or(Ok(scheme), |rule| scheme.with_rule(rule))?,
            schemes: by_pattern.collect(),
            loaders: self.loaders.clone(),
            layout: self.layout,
            activations: self.activations,
            include: self.include.clone(),
            exclude: self.exclude.clone(),
        })
    }

    /// This command with other options, quoted for a shell.
    fn command(&self, other: &QuantizeOptions, force: bool) -> Result<String> {
        let mut words = vec!["lowbit".to_owned(), "quantize".to_owned()];
        for path in [&self.input, self.destination.path()].map(|it| it.to_string_lossy()) {
            words.push(if path.starts_with('-') { format!("./{path}") } else { path.into() });
        }
        let mut option = |name: &str, value: String| match value.starts_with('-') {
            true => words.push(format!("--{name}={value}")),
            false => words.extend([format!("--{name}"), value]),
        };
        if other.scheme == self.for_library()?.scheme {
            option("scheme", self.preset()?.to_string());
            self.element.iter().for_each(|it| option("element", it.to_string()));
            self.scale_rule.iter().for_each(|it| option("scale-rule", it.to_string()));
        } else {
            option("scheme", other.scheme.to_string());
        }
        other.schemes.iter().for_each(|(it, scheme)| option("scheme", format!("{it}={scheme}")));
        other.loaders.iter().for_each(|it| option("for", it.to_string()));
        other.include.iter().for_each(|it| option("include", it.clone()));
        other.exclude.iter().for_each(|it| option("exclude", it.clone()));
        words.extend(other.activations.then(|| "--activations".into()));
        words.extend(force.then(|| "--force".into()));
        Ok(shlex::try_join(words.iter().map(String::as_str))?)
    }

    fn commands(&self, others: &[QuantizeOptions], force: bool) -> Result<Vec<String>> {
        others.iter().map(|other| self.command(other, force)).collect()
    }
}

pub fn run(options: &Options) -> Result {
    let how = options.for_library()?;
    let (input, device) = (Checkpoint::open(&options.input)?, options.common.device_for_files()?);
    let written =
        options.destination.write(|it| lowbit_checkpoint::quantize(&input, it, &device, &how));
    if let Some(error @ Error::Unloadable { alternatives, .. }) =
        written.as_ref().err().and_then(|it| it.downcast_ref())
        && !alternatives.is_empty()
    {
        let commands = options.commands(alternatives, options.destination.is_forced())?;
        return Err(format!("{error}. This works: `{}`", commands.join("`, or `")).into());
    }
    let done = written?;
    // The output exists now, so a second try must replace it.
    let alternatives = options.commands(&done.alternatives, true)?;
    let report = report::Report {
        done,
        scheme: how.scheme,
        device,
        alternatives,
        left_out: left_out(&input)?,
    };
    if options.common.json { report.print_json() } else { report.print() }
}
