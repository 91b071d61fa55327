//! The question, asked on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::pty::openpty;
use testbed::ec2::InstanceState::{Running, Stopped};
use testbed::{eventually, patiently};
use tokio::process::{Child, Command};

use crate::scene::Scene;

const END_OF_INPUT: &str = "\x04";

/// A `detach` that has asked its question and is waiting.
struct Question {
    child: Child,
    keyboard: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Question {
    async fn open(scene: &Scene, flags: &[&str]) -> Self {
        let pty = openpty(None, None).unwrap();
        let terminal = || pty.slave.try_clone().unwrap();
        let child = Command::from(scene.program.command())
            .args(["detach", &scene.volume.to_string()])
            .args(flags)
            .stdin(terminal())
            .stdout(terminal())
            .stderr(terminal())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let question = Self {
            child,
            keyboard: pty.master.try_clone().unwrap().into(),
            screen: Arc::default(),
        };
        let (mut display, screen) = (File::from(pty.master), question.screen.clone());
        std::thread::spawn(move || {
            let mut chunk = [0; 1024];
            while let Ok(length @ 1..) = display.read(&mut chunk) {
                screen.lock().unwrap().extend(&chunk[..length]);
            }
        });
        question.shows("Go ahead? [y/N] ").await;
        question
    }

    fn screen(&self) -> String {
        String::from_utf8_lossy(&self.screen.lock().unwrap()).into_owned()
    }

    async fn shows(&self, text: &str) {
        let what = format!("the screen shows {text:?}");
        eventually(&what, || self.screen().contains(text)).await;
    }

    /// Types `keys`, and expects this exit code and these last words.
    async fn answer(mut self, keys: &str, code: i32, saying: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let status = patiently("the command ends", self.child.wait()).await;
        assert_eq!(status.unwrap().code(), Some(code), "{}", self.screen());
        self.shows(saying).await;
    }
}

#[tokio::test]
async fn yes_detaches_and_nothing_happens_before_it() {
    for keys in ["y\n", " YES \n"] {
        let scene = Scene::with_holder(Stopped).await;
        let question = Question::open(&scene, &[]).await;
        let plan = format!("detach from {}", scene.holder);
        assert!(question.screen().contains(&plan));
        scene.assert_untouched();
        question.answer(keys, 0, "Result   detached").await;
        scene.assert_detached_plainly();
    }
}

#[tokio::test]
async fn anything_but_yes_changes_nothing() {
    let scene = Scene::with_holder(Stopped).await;
    for keys in ["n\n", "\n", "yesterday\n", END_OF_INPUT] {
        let question = Question::open(&scene, &[]).await;
        question.answer(keys, 1, "nothing was changed").await;
    }
    let question = Question::open(&scene, &["-o", "json"]).await;
    question.answer("n\n", 1, r#""reason": "declined""#).await;
    scene.assert_untouched();
}

#[tokio::test]
async fn force_warns_before_it_asks() {
    let scene = Scene::with_holder(Running).await;
    let question = Question::open(&scene, &["--force"]).await;
    assert!(question.screen().contains("warning: this machine may be"));
    question.answer("n\n", 1, "nothing was changed").await;
    scene.assert_untouched();
}

#[tokio::test]
async fn a_machine_that_starts_while_the_question_is_open_is_left_alone() {
    // With --force too: the person was shown a stopped machine, and no warning.
    for flags in [&[][..], &["--force"]] {
        let scene = Scene::with_holder(Stopped).await;
        let question = Question::open(&scene, flags).await;
        scene.ec2.power_on(scene.holder);
        question.answer("y\n", 3, "may still write").await;
        scene.assert_untouched();
    }
}

#[tokio::test]
async fn a_volume_that_moves_while_the_question_is_open_is_left_alone() {
    let scene = Scene::with_holder(Running).await;
    let question = Question::open(&scene, &["--force"]).await;
    scene.ec2.release(scene.volume);
    scene.ec2.attach(scene.volume, scene.ec2.launch());
    question.answer("y\n", 0, "not attached there").await;
    scene.assert_untouched();
}

#[tokio::test]
async fn time_spent_on_the_question_does_not_count_towards_the_timeout() {
    let scene = Scene::with_holder(Stopped).await;
    let question = Question::open(&scene, &["--timeout", "8s"]).await;
    tokio::time::sleep(Duration::from_secs(8)).await;
    question.answer("y\n", 0, "Result   detached").await;
    scene.assert_detached_plainly();
}
