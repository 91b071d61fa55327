//! Log output, on standard error.

use std::fmt;
use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Filter};
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn init_logs(level: LogLevel, format: LogFormat) {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    // Our own lines only, at any level: libraries log frames, headers and key IDs.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(stderr)
        .with_target(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// Set only in a process that runs a person's command, since all that it does is that person's doing.
static USER: OnceLock<Option<String>> = OnceLock::new();

pub fn is_command() -> bool {
    USER.get().is_some()
}

/// The Kubernetes user who runs this command. `None` in a controller, and where there is no cluster.
pub fn user() -> Option<&'static str> {
    USER.get()?.as_deref()
}

/// For a command. It tells a person of its progress in its own words, so only its writes are logged.
/// From now on, log lines and Events name `user`.
pub fn log_actions(user: Option<String>) {
    USER.get_or_init(|| user);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(stderr)
        .with_target(false)
        .with_ansi(false);
    tracing_subscriber::registry()
        .with(lines.with_filter(Actions))
        .init();
}

/// Lets through our decisions whose verdict is `act`, and our writes of annotations.
struct Actions;

impl<S> Filter<S> for Actions {
    fn enabled(&self, line: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        line.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn event_enabled(&self, line: &Event<'_>, _: &Context<'_, S>) -> bool {
        let mut acts = line.fields().any(|it| it.name() == "annotation");
        line.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            acts |= field.name() == "verdict" && format!("{value:?}") == "\"act\"";
        });
        acts
    }
}
