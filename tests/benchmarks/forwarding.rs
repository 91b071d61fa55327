//! What a sidecar adds to a call, beside a direct connection, HAProxy and nginx.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use tempfile::TempDir;
use testbed::{client::CsiClient, csi::ProbeRequest, eventually, sidecar::Program, tools};

use crate::{figures::mebibytes, tested_binary};

/// Each round tries every route in turn, so that all meet the same noise.
const ROUNDS: usize = 11;
const CALLS: usize = 3_000;
const CONNECTIONS: usize = 400;
const ENDURANCE: usize = 1_000_000;
const STARTS: usize = 21;

/// On one connection, a sidecar may add this many times what HAProxy adds at the median.
const TARGET: f64 = 1.25;

/// A sidecar holds a Probe in memory, as it does the calls that it reads, and streams the rest.
const HELD: &str = "/csi.v1.Identity/Probe";
const STREAMED: &str = "/csi.v1.Node/NodeGetCapabilities";

struct Route {
    name: &'static str,
    socket: PathBuf,
    server: Child,
}

impl Drop for Route {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

struct Bench {
    dir: TempDir,
    program: Program,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() {
    let Some(hostpath) = env::var_os("CSI_HOSTPATH_BIN") else {
        return println!("Skipped: CSI_HOSTPATH_BIN must name a hostpathplugin.");
    };
    if ["h2load", "haproxy", "nginx"]
        .iter()
        .any(|it| tools::require(it).is_none())
    {
        return;
    }
    let binary = tested_binary();
    println!("Binary: {binary}; CSI_UNSTICK_BIN names another");
    let bench = Bench {
        dir: TempDir::new().expect("a temporary directory"),
        program: Program::without_cloud(fs::canonicalize(binary).expect("the binary exists")),
    };
    let routes = [
        bench.serve("direct", bench.driver(hostpath.as_ref())).await,
        bench.serve("HAProxy", bench.haproxy()).await,
        bench.serve("nginx", bench.nginx()).await,
        bench.serve("controller", bench.sidecar("controller")).await,
        bench.serve("node", bench.sidecar("node")).await,
    ];
    let one_connection = format!("-n {CALLS} -c 1");
    let many = format!("-n {CONNECTIONS} -c {CONNECTIONS} -r 1 --rate-period 1ms");
    for method in [STREAMED, HELD] {
        println!("\n{method}, one connection; microseconds, the median of {ROUNDS} rounds:");
        let added = bench.compare(&routes, method, &one_connection);
        for (sidecar, own) in routes.iter().zip(&added).skip(3) {
            let (name, ratio) = (sidecar.name, own / added[1]);
            let verdict = if ratio <= TARGET { "met" } else { "missed" };
            println!(
                "  {name} adds {ratio:.2} times HAProxy's latency; the target of at most {TARGET} is {verdict}"
            );
        }
    }
    println!("\n{STREAMED}, a new connection for each call, which has no target:");
    bench.compare(&routes, STREAMED, &many);
    println!();
    for sidecar in &routes[3..] {
        bench.endure(sidecar);
    }
    // Frees the sidecars' sockets.
    let [_driver, ..] = { routes };
    for side in ["controller", "node"] {
        bench.time_starts(side).await;
    }
}

/// The servers.
impl Bench {
    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn socket(&self, route: &str) -> String {
        self.path(&format!("{route}.sock")).display().to_string()
    }

    fn launch(&self, name: &'static str, mut command: Command) -> Route {
        let _ = fs::remove_file(self.socket(name));
        let server = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Route {
            name,
            socket: self.socket(name).into(),
            server: server.expect("the server starts"),
        }
    }

    async fn serve(&self, name: &'static str, command: Command) -> Route {
        let route = self.launch(name, command);
        eventually("the server listens", || route.socket.exists()).await;
        testbed::patiently("the server answers", route.until_ready()).await;
        route
    }

    fn driver(&self, hostpath: &Path) -> Command {
        let mut command = Command::new(hostpath);
        command.arg(format!("--endpoint=unix://{}", self.socket("direct")));
        command
            .args(["--nodeid=node", "--statedir"])
            .arg(self.path("state"));
        command
    }

    fn haproxy(&self) -> Command {
        let (listen, driver) = (self.socket("HAProxy"), self.socket("direct"));
        let config = format!(
            "global\n nbthread 1\n maxconn 400\n\
             listen csi\n mode http\n http-reuse always\n\
             timeout connect 5s\n timeout client 1m\n timeout server 1m\n\
             bind unix@{listen} proto h2\n server driver unix@{driver} proto h2\n"
        );
        self.configured("haproxy", "-f", &config)
    }

    fn nginx(&self) -> Command {
        let (listen, driver, dir) = (
            self.socket("nginx"),
            self.socket("direct"),
            self.dir.path().display(),
        );
        let config = format!(
            "daemon off; master_process off; pid {dir}/nginx.pid; error_log stderr; events {{}}
             http {{ access_log off; keepalive_requests {ENDURANCE};
               upstream driver {{ server unix:{driver}; keepalive 8; keepalive_requests {ENDURANCE}; }}
               server {{ listen unix:{listen} http2; location / {{ grpc_pass grpc://driver; }} }} }}"
        );
        self.configured("nginx", "-c", &config)
    }

    fn configured(&self, program: &str, flag: &str, config: &str) -> Command {
        let path = self.path(&format!("{program}.conf"));
        fs::write(&path, config).expect("a configuration file");
        let mut command = Command::new(program);
        command.arg(flag).arg(path);
        command
    }

    fn sidecar(&self, side: &str) -> Command {
        let mut command = self.program.command();
        command.args([
            side,
            "--listen",
            &self.socket(side),
            "--driver",
            &self.socket("direct"),
        ]);
        if side == "node" {
            command.arg("--kubelet-dir").arg(self.dir.path());
            command.arg("--state-dir").arg(self.path("journal"));
        }
        command
    }
}

/// The measurements.
impl Bench {
    /// The time of each call in microseconds, sorted.
    fn load(&self, route: &Route, method: &str, load: &str) -> Vec<f64> {
        let (message, log) = (self.path("message"), self.path("log"));
        fs::write(&message, [0; 5]).expect("an empty gRPC message");
        let _ = fs::remove_file(&log);
        let mut command = Command::new("h2load");
        command
            .args(load.split(' '))
            .arg("-d")
            .arg(message)
            .arg("--log-file")
            .arg(&log);
        command.args(["-H", "content-type: application/grpc", "-H", "te: trailers"]);
        command.arg(format!("-Bunix:{}", route.socket.display()));
        let output = command.arg(format!("http://localhost{method}")).output();
        let report = String::from_utf8(output.expect("h2load runs").stdout).expect("text");
        // A gRPC error is an HTTP success too, but has no data.
        let succeeded = report.contains(" 0 failed, 0 errored") && !report.contains("(0) data");
        assert!(succeeded, "{}: {report}", route.name);
        let log = fs::read_to_string(log).expect("h2load's log");
        let time = |line: &str| line.split('\t').nth(2)?.parse().ok();
        sorted(log.lines().map(|it| time(it).expect("a call's time")))
    }

    /// Prints a table, and returns what each route adds to the direct call at the median.
    fn compare(&self, routes: &[Route], method: &str, load: &str) -> Vec<f64> {
        let round = |_| {
            let times = routes.iter().map(|it| self.load(it, method, load));
            Vec::from_iter(times.map(|it| [quantile(&it, 0.5), quantile(&it, 0.99)]))
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let typical = |figure: &dyn Fn(&Vec<[f64; 2]>) -> f64| {
            quantile(&sorted(rounds.iter().map(figure)), 0.5)
        };
        println!("  {:<11} median  added    p99  added", "");
        let mut added_at_median = Vec::new();
        for (at, route) in routes.iter().enumerate() {
            let own = |which: usize| typical(&|it| it[at][which]);
            let added = |which: usize| typical(&|it| it[at][which] - it[0][which]);
            let (name, [a, b, c, d]) = (route.name, [own(0), added(0), own(1), added(1)]);
            println!("  {name:<11} {a:>6.0} {b:>6.0} {c:>6.0} {d:>6.0}");
            added_at_median.push(b);
        }
        added_at_median
    }

    fn endure(&self, sidecar: &Route) {
        const PARTS: usize = 4;
        let mut resident = vec![sidecar.resident()];
        for method in [HELD, STREAMED].repeat(PARTS / 2) {
            self.load(
                sidecar,
                method,
                &format!("-n {} -c 4 -m 8", ENDURANCE / PARTS),
            );
            resident.push(sidecar.resident());
        }
        let name = sidecar.name;
        println!(
            "{name}: MiB resident before, and after each quarter of {ENDURANCE} calls: {resident:.1?}"
        );
    }

    async fn time_starts(&self, side: &'static str) {
        let (mut times, mut idle) = (Vec::new(), 0.0);
        for _ in 0..STARTS {
            let started = Instant::now();
            let route = self.launch(side, self.sidecar(side));
            testbed::patiently("the sidecar answers", route.until_ready()).await;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
            idle = route.resident();
        }
        let times = sorted(times);
        let (median, worst) = (quantile(&times, 0.5), quantile(&times, 1.0));
        println!(
            "{side}: ms from exec to the driver's first answer: median {median:.1}, worst {worst:.1}; then {idle:.1} MiB"
        );
    }
}

impl Route {
    async fn until_ready(&self) {
        let probe = async || {
            CsiClient::new(&self.socket)
                .identity()
                .probe(ProbeRequest {})
                .await
        };
        while !probe()
            .await
            .is_ok_and(|it| it.get_ref().ready.is_none_or(|it| it.value))
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn resident(&self) -> f64 {
        mebibytes(self.server.id(), "VmRSS")
    }
}

fn sorted(samples: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples
}

fn quantile(sorted: &[f64], share: f64) -> f64 {
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
