//! Summaries of samples, and of how busy the machine was while they were taken.

use std::{
    fmt, fs,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

pub struct Spread {
    pub best: f64,
    pub median: f64,
    pub worst: f64,
}

impl Spread {
    /// `None` if there are no samples.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut samples: Vec<f64> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let (best, worst, count) = (*samples.first()?, *samples.last()?, samples.len());
        Some(Self {
            best,
            median: samples[(count - 1) / 2].midpoint(samples[count / 2]),
            worst,
        })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (best, median, worst) = (self.best, self.median, self.worst);
        write!(f, "best {best:.1}, median {median:.1}, worst {worst:.1}")
    }
}

pub struct LoadMeter {
    stop: Sender<()>,
    samples: JoinHandle<Vec<f64>>,
}

impl LoadMeter {
    pub fn start() -> Self {
        let (stop, stopped) = mpsc::channel();
        let samples = thread::spawn(move || {
            let mut samples = Vec::new();
            while stopped.recv_timeout(Duration::from_secs(5)) == Err(RecvTimeoutError::Timeout) {
                samples.extend(load_average());
            }
            samples
        });
        Self { stop, samples }
    }

    pub fn finish(self) -> String {
        drop(self.stop);
        match Spread::of(self.samples.join().expect("the meter does not panic")) {
            Some(load) => format!("Load average over one minute: {load}"),
            None => "The load average is not known.".to_owned(),
        }
    }
}

fn load_average() -> Option<f64> {
    let text = fs::read_to_string("/proc/loadavg").ok()?;
    text.split(' ').next()?.parse().ok()
}

/// User and system time, with that of threads that have ended.
pub fn cpu_time(pid: u32) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).expect("the sidecar runs");
    let (_, fields) = stat.rsplit_once(") ").expect("a command name");
    let times = fields.split(' ').skip(11).take(2);
    TICK * times
        .map(|it| it.parse::<u32>().expect("a number"))
        .sum::<u32>()
}

/// A number in /proc/PID/status.
pub fn status_field(pid: u32, name: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the sidecar runs");
    let line = (status.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let number = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
    number.expect("a numeric field")
}

pub fn mebibytes(pid: u32, name: &str) -> f64 {
    status_field(pid, name) / 1024.0
}
