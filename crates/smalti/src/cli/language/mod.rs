//! The commands for language models, and the flags that they share.

pub(super) mod bench;
pub(super) mod generate;
pub(super) mod serve;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use smalti_runtime::Target;
use smalti_serve::llm::{Model, Options, Plan, Precision};
use smalti_serve::{Language, hub};

use super::Outcome;

/// Which files to use, and how to compute with them.
#[derive(Args)]
#[command(next_help_heading = "Model")]
struct ModelFlags {
    /// A branch, a tag or a commit on the hub [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// A Jinja file that stands in for the model's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// fp32, bf16, fp8 or int4 [default: fp8 or fp32 if the checkpoint is that, and otherwise bf16]
    #[arg(long)]
    precision: Option<Precision>,
    /// Whether FP8 weights meet inputs that are rounded to FP8 too [default: on Hopper]
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    fp8_activations: Option<bool>,
    /// Such as cpu or cuda:1 [default: the first GPU, or else the CPU]
    #[arg(long)]
    device: Option<Target>,
    /// The most tokens in one step; a longer prompt goes in chunks [default: suits the device]
    #[arg(long, value_name = "TOKENS")]
    step_tokens: Option<u64>,
    /// Give a sequence the same logits whatever runs beside it, at some cost in speed
    #[arg(long)]
    deterministic: bool,
}

impl ModelFlags {
    fn open(&self, model: &Path) -> Outcome<(PathBuf, Language)> {
        let mut meter = Meter::new();
        let folder = hub::locate(model, self.revision.as_deref(), &mut |file, done, all| {
            meter.show(format_args!("downloading {file}"), done, all);
        })?;
        let language = Language::load(&folder, self.chat_template.as_deref())?;
        Ok((folder, language))
    }

    fn options(&self) -> Outcome<Options> {
        let mut options = Options::new(vec![self.device.map_or_else(Target::best, Ok)?]);
        (options.precision, options.fp8_activations) = (self.precision, self.fp8_activations);
        (options.step_tokens, options.deterministic) = (self.step_tokens, self.deterministic);
        Ok(options)
    }
}

/// Says what it will take before it takes it.
fn load(folder: &Path, options: &Options) -> Outcome<Model> {
    let plan = Plan::new(folder, options)?;
    note(plan.to_string().trim_end());
    let mut meter = Meter::new();
    Ok(plan.load(&mut |done, all| meter.show("loading the weights", done, all))?)
}

/// Standard output is for results. A log that cannot be written stops nothing.
fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// The progress of what takes long: one line that changes on a terminal, and a line now and then in a log.
struct Meter {
    is_terminal: bool,
    last: Instant,
    is_unfinished: bool,
}

impl Meter {
    fn new() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), last: Instant::now(), is_unfinished: false }
    }

    fn show(&mut self, task: impl Display, done: u64, all: u64) {
        let is_due = self.last.elapsed() > Duration::from_millis(if self.is_terminal { 200 } else { 3000 });
        if !(is_due || done == all && self.is_unfinished) {
            return;
        }
        (self.last, self.is_unfinished) = (Instant::now(), done < all);
        let line = format!("{task}: {:.0} of {:.0} MB", done as f64 / 1e6, all as f64 / 1e6);
        let end = if self.is_terminal && self.is_unfinished { '\r' } else { '\n' };
        let _ = write!(io::stderr(), "{line}{end}");
    }
}

impl Drop for Meter {
    /// An error is about to be printed.
    fn drop(&mut self) {
        if self.is_terminal && self.is_unfinished {
            note("");
        }
    }
}
