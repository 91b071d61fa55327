//! What a panic does. It ends a command, and it ends a sidecar that is still being set up, which
//! would otherwise fail every call while it passed its liveness probe. Once a sidecar is serving, a
//! panic ends only its own task, so that a bug that one volume triggers cannot affect the others.

use std::panic;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Failure;

static IS_SET_UP: AtomicBool = AtomicBool::new(false);

pub fn end_the_process() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if IS_SET_UP.load(Ordering::Relaxed) {
            return usual(panic);
        }
        let cause = panic.payload_as_str().unwrap_or("a panic");
        let place = panic.location().map(|it| format!(" (at {it})"));
        Failure::Failed(format!(
            "cannot go on: {cause}{}",
            place.unwrap_or_default()
        ))
        .report();
        std::process::exit(1);
    }));
}

pub fn end_only_their_task() {
    IS_SET_UP.store(true, Ordering::Relaxed);
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::process::Command;

    const STAGE: &str = "PANIC_AT_STAGE";

    /// The hook belongs to the whole process, so this test runs itself again in another.
    #[tokio::test]
    async fn a_task_that_panics_ends_the_process_only_during_set_up() {
        if let Ok(stage) = env::var(STAGE) {
            super::end_the_process();
            if stage == "serving" {
                super::end_only_their_task();
            }
            assert!(tokio::spawn(async { panic!("a fault") }).await.is_err());
            return;
        }
        let name = std::thread::current().name().unwrap().to_owned();
        for (stage, code, words) in [
            ("set-up", 1, "error: cannot go on: a fault"),
            ("serving", 0, "panicked"),
        ] {
            let mut again = Command::new(env::current_exe().unwrap());
            again
                .args([&name, "--exact", "--nocapture"])
                .env(STAGE, stage);
            let output = again.output().unwrap();
            assert_eq!(output.status.code(), Some(code), "{output:?}");
            assert!(String::from_utf8_lossy(&output.stderr).contains(words));
        }
    }
}
