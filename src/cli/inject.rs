//! `csi-unstick inject` and `uninject`: filters for a driver's manifests.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use clap::parser::ValueSource;

use super::flags::with_usual_spellings;
use super::{Failure, controller, node};
use crate::cluster::object_name;
use crate::inject::{self, ControllerOptions, Flags, NodeOptions, Options, Rewritten};

const MAX_MIB: u64 = 16;

const EXAMPLES: &str = "\
Examples:
  kubectl -n kube-system get deploy ebs-csi-controller -o yaml | csi-unstick inject --image IMAGE | kubectl apply -f -
  csi-unstick inject driver.yaml --image IMAGE --controller-arg=--dry-run > protected.yaml
  csi-unstick inject driver.yaml --image IMAGE --node --node-arg=--evict-pods=false -n storage";

const UNDO_EXAMPLES: &str = "\
Examples:
  kubectl -n kube-system get deploy ebs-csi-controller -o yaml | csi-unstick uninject | kubectl replace -f -
  csi-unstick uninject protected.yaml > driver.yaml";

#[derive(clap::Args)]
struct Input {
    /// YAML or JSON: documents, a List, or the output of `kubectl get`; "-" is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    file: PathBuf,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// The csi-unstick image that the sidecars run
    #[arg(long, value_parser = image)]
    image: String,

    /// Do the node DaemonSet too. Rolling it kills the FUSE clients that run in it: drain nodes first
    #[arg(long)]
    node: bool,

    /// The namespace of workloads that name none. Default: the one in the driver's own role bindings
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,

    /// A flag for `csi-unstick controller`; repeat it, or put spaces between flags
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    controller_arg: Vec<String>,

    /// A flag for `csi-unstick node`, likewise
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    node_arg: Vec<String>,
}

#[derive(clap::Args)]
#[command(after_help = UNDO_EXAMPLES)]
pub struct UndoArgs {
    #[command(flatten)]
    input: Input,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if !args.node && args.node_arg.iter().any(|it| !it.trim().is_empty()) {
        return Err(Failure::Usage("--node-arg needs --node".to_owned()));
    }
    let node = args.node.then(|| node_options(&args.node_arg));
    let options = Options {
        controller: controller_options(&args.controller_arg)?,
        node: node.transpose()?,
        image: args.image,
        namespace: args.namespace,
    };
    print(inject::inject(&args.input.read()?, &options))
}

pub fn undo(args: &UndoArgs) -> Result<(), Failure> {
    print(inject::uninject(&args.input.read()?))
}

fn controller_options(given: &[String]) -> Result<ControllerOptions, Failure> {
    let (flags, parsed) =
        check::<controller::Args>("--controller-arg", given, &["--listen", "--driver"])?;
    let cloud = parsed.get_raw("cloud").into_iter().flatten().next();
    let cloud = cloud.map(|it| it.to_string_lossy().to_ascii_lowercase());
    let cloud_config = parsed.get_many("cloud_config").into_iter().flatten();
    let lease_namespace = parsed.get_one("lease_namespace").cloned();
    Ok(ControllerOptions {
        flags,
        cloud: cloud.filter(|it| it != "auto"),
        cloud_config: cloud_config.cloned().collect(),
        fence: parsed.get_flag("fence"),
        driver_name: parsed.get_one("driver_name").cloned(),
        lease_namespace: lease_namespace.unwrap_or_default(),
    })
}

fn node_options(given: &[String]) -> Result<NodeOptions, Failure> {
    let reserved = ["--listen", "--driver", "--state-dir", "--node-name"];
    let (flags, parsed) = check::<node::Args>("--node-arg", given, &reserved)?;
    let is_given = parsed.value_source("kubelet_dir") == Some(ValueSource::CommandLine);
    let kubelet_dir = parsed.get_one::<PathBuf>("kubelet_dir");
    let kubelet_dir = kubelet_dir.filter(|_| is_given).cloned();
    if kubelet_dir.as_ref().is_some_and(|it| it.is_relative()) {
        return Err(Failure::Usage(
            "--node-arg: --kubelet-dir must be an absolute path".to_owned(),
        ));
    }
    Ok(NodeOptions {
        flags,
        kubelet_dir,
        evict_pods: parsed.get_flag("evict_pods"),
        lease_namespace: parsed
            .get_one("lease_namespace")
            .cloned()
            .unwrap_or_default(),
    })
}

/// Parses flags as the sidecar will, so that a typing mistake cannot crash the driver's pod.
fn check<Sidecar: clap::Args>(
    flag: &str,
    given: &[String],
    reserved: &[&str],
) -> Result<(Flags, ArgMatches), Failure> {
    let words = given.iter().flat_map(|it| it.split_whitespace());
    let words: Vec<_> = words.map(str::to_owned).collect();
    let mut names = words.iter().filter_map(|it| it.split('=').next());
    if let Some(name) = names.find(|it| reserved.contains(it)) {
        return Err(Failure::Usage(format!("{flag}: inject sets {name} itself")));
    }
    let command = clap::Command::new("sidecar")
        .no_binary_name(true)
        .disable_help_flag(true);
    // The pod will not have our environment, so these flags get no variables.
    let command = with_usual_spellings(Sidecar::augment_args(command));
    let ours = reserved.iter().map(|it| format!("{it}=x"));
    let parsed = command.try_get_matches_from(ours.chain(words.clone()));
    let parsed = parsed
        .map_err(|error| Failure::Usage(format!("{flag}: {}", Failure::from_parser(&error))))?;
    let flags = Flags {
        words,
        http_endpoint: parsed.get_one("http_endpoint").cloned(),
    };
    Ok((flags, parsed))
}

pub fn image(text: &str) -> Result<String, String> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "._-/:@[]".contains(it);
    let is_valid = text.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '[')
        && text.ends_with(|it: char| !":/@".contains(it))
        && !text.contains("//")
        && text.chars().all(is_allowed);
    is_valid
        .then(|| text.to_owned())
        .ok_or_else(|| "expected an image, as in REPOSITORY:TAG".to_owned())
}

impl Input {
    fn read(&self) -> Result<String, Failure> {
        let is_stdin = self.file == Path::new("-");
        if is_stdin && io::stdin().is_terminal() {
            return Err(Failure::Usage(
                "name a FILE, or pipe the manifests in".to_owned(),
            ));
        }
        let name = match is_stdin {
            true => "standard input".into(),
            false => self.file.to_string_lossy(),
        };
        let failed = |cause: String| Failure::Failed(format!("cannot read {name}: {cause}"));
        let (limit, mut bytes) = (MAX_MIB << 20, Vec::new());
        let mut read = |from: &mut dyn Read| from.take(limit + 1).read_to_end(&mut bytes);
        let size = match is_stdin {
            true => read(&mut io::stdin()),
            false => File::open(&self.file).and_then(|mut it| read(&mut it)),
        };
        if size.map_err(|error| failed(error.to_string()))? as u64 > limit {
            return Err(failed(format!("it is larger than {MAX_MIB} MiB")));
        }
        decode(bytes).ok_or_else(|| failed("it is not UTF-8 text".to_owned()))
    }
}

/// Windows PowerShell's `>` writes UTF-16, which kubectl reads too.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    char::decode_utf16(bytes[2..].as_chunks().0.iter().copied().map(unit))
        .map(Result::ok)
        .collect()
}

fn print(result: Result<Rewritten, impl ToString>) -> Result<(), Failure> {
    let Rewritten { text, notes } =
        result.map_err(|refusal| Failure::Failed(refusal.to_string()))?;
    let mut stdout = io::stdout().lock();
    let written = write!(stdout, "{text}").and_then(|()| stdout.flush());
    written.map_err(|error| Failure::Failed(format!("cannot write the manifests: {error}")))?;
    for note in notes {
        let note = note.replace(char::is_control, "?");
        // The manifests are already written, so a closed standard error is not a failure.
        let _ = writeln!(io::stderr(), "note: {note}");
    }
    Ok(())
}
