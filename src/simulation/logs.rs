//! Puts the product's log lines into the timeline of the run on this thread.

use std::cell::RefCell;
use std::fmt;
use std::sync::Once;
use std::time::Instant;

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use super::world::{Timeline, stamped};
use crate::runtime::{self, lock};

thread_local! {
    /// With the time at which its run began.
    static TIMELINE: RefCell<Option<(Timeline, Instant)>> = const { RefCell::new(None) };
}

/// One subscriber serves every thread. With one for each, a thread that keeps no timeline can
/// switch a log line off for all, since tracing remembers who was interested in it.
pub fn send_to(timeline: Option<Timeline>) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| tracing_subscriber::registry().with(ToTimeline).init());
    TIMELINE.set(timeline.map(|it| (it, runtime::instant())));
}

struct ToTimeline;

impl<S: Subscriber> Layer<S> for ToTimeline {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, _: &Metadata<'_>, _: Context<'_, S>) -> bool {
        TIMELINE.with_borrow(Option::is_some)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = "  log    ".to_owned();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if !matches!(field.name(), "detail" | "instance") {
                line += &format!(" {value:?}").replace('"', "");
            }
        });
        if let Some((timeline, epoch)) = TIMELINE.with_borrow(Clone::clone) {
            lock(&timeline).push(stamped(epoch, line));
        }
    }
}
