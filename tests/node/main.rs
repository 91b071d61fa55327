//! `csi-unstick node` between a fake kubelet and a driver that makes real mounts.
//!
//! Each test runs as root, in a process and namespaces of its own.

/// Lists a module's tests. One that is left out is dead code, which the compiler reports.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$(crate::Test {
            path: concat!(module_path!(), "::", stringify!($test)),
            start: || Box::pin($test()),
        }),*];
    };
}

mod bed;
mod boundaries;
mod calls;
mod containers;
mod devices;
mod journal;
mod lapses;
mod operability;
mod parity;
mod repair;
mod restraint;
mod sanity;
mod scene;
mod silence;
mod sub_paths;
mod teardown;
mod unanswered;

use std::{process::ExitCode, time::Duration};

use futures::future::LocalBoxFuture;
use testbed::{
    libtest_mimic::{self, Arguments, Trial},
    node::{self, isolation},
};

const MODULES: [&[Test]; 15] = [
    // First, since it has the longest tests.
    repair::TESTS,
    bed::TESTS,
    boundaries::TESTS,
    calls::TESTS,
    containers::TESTS,
    devices::TESTS,
    journal::TESTS,
    lapses::TESTS,
    operability::TESTS,
    restraint::TESTS,
    sanity::TESTS,
    silence::TESTS,
    sub_paths::TESTS,
    teardown::TESTS,
    unanswered::TESTS,
];

/// Reached only by a test that is stuck in a system call, where no wait of its own can time out.
const TIME_LIMIT: Duration = Duration::from_secs(240);

pub struct Test {
    path: &'static str,
    start: fn() -> LocalBoxFuture<'static, ()>,
}

type Start = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()>>;

/// Each test's name, and the way to start it.
fn all() -> impl Iterator<Item = (String, Start)> {
    let listed = MODULES.into_iter().flatten().map(|test| {
        let name = test.path.trim_start_matches("node::");
        (name.to_owned(), Box::new(test.start) as Start)
    });
    listed.chain(parity::tests())
}

fn main() -> ExitCode {
    node::serve_if_asked();
    if let Some(wanted) = isolation::entered() {
        let (_, start) = all()
            .find(|(name, _)| *name == wanted)
            .expect("a test's name");
        run_here(start);
        return ExitCode::SUCCESS;
    }
    let is_possible = isolation::is_possible();
    let has_sanity = sanity::is_possible();
    let trials = all().map(|(name, _)| {
        let lacks_programs = name.starts_with("sanity::") && !has_sanity;
        Trial::test(name.clone(), move || {
            let ended = isolation::run(&name, TIME_LIMIT);
            let failure = || format!("{}\n{}", ended.status, ended.output).into();
            ended.status.success().then_some(()).ok_or_else(failure)
        })
        .with_ignored_flag(!is_possible || lacks_programs)
    });
    let mut arguments = Arguments::from_args();
    // libtest-mimic does not read this variable, which tests/run sets.
    let threads = std::env::var("RUST_TEST_THREADS")
        .ok()
        .and_then(|it| it.parse().ok());
    arguments.test_threads = arguments.test_threads.or(threads);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

#[tokio::main(flavor = "current_thread")]
async fn run_here(start: Start) {
    start().await;
}
