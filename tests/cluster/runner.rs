//! Runs scenarios side by side, since they mostly wait on Kubernetes' timers.

use std::thread;

use testbed::cluster::{ControlPlane, Mode};

/// Runs `scenario` with the product as a sidecar and, at the same time, standalone.
pub fn in_both_modes(scenario: impl AsyncFn(Mode) + Sync) {
    if !ControlPlane::is_installed() {
        return;
    }
    let scenario = &scenario;
    let failed: Vec<_> = thread::scope(|scope| {
        let threads = [Mode::Sidecar, Mode::Standalone].map(|mode| {
            let thread = thread::Builder::new().name(format!("{mode:?}"));
            let thread = thread.spawn_scoped(scope, move || once(scenario(mode)));
            (mode, thread.expect("a thread"))
        });
        let threads = threads.into_iter();
        threads
            .filter_map(|(mode, thread)| thread.join().is_err().then_some(mode))
            .collect()
    });
    assert!(failed.is_empty(), "failed as {failed:?}");
}

pub fn once(scenario: impl Future<Output = ()>) {
    if ControlPlane::is_installed() {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().expect("a runtime");
        runtime.block_on(Box::pin(scenario));
    }
}
