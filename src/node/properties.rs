//! What holds of the mount table, of kubelet's paths and of the journal's files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use prost::Message;

use super::journal::JournalFile;
use super::kubelet::KubeletDir;
use super::table::MountTable;
use crate::csi::{self, NodePublishVolumeRequest};
use crate::properties::{Property, dice, owned};
use crate::safety::MountId;

const ROOT: &str = "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n";

pub const MOUNTINFO: Property = Property {
    check: |bytes| {
        any_name_reads_back_from_the_kernels_escapes(bytes);
        a_table_is_read_whole_or_not_at_all(bytes)
    },
    samples: || {
        let mounts = [
            "2 1 0:40 / /a\\040b ro,nosuid shared:7 master:2 - fuse.s3 bucket rw\n\
             3 2 0:41 /d//deleted /a\\040b rw - fuse /dev/fuse rw\n",
            "4 1 0:50 / /n/m rw - nfs4 [::1]:/export/a rw\n5 1 0:51 / /n rw - tmpfs  rw\n",
        ];
        mounts.map(|it| format!("{ROOT}{it}").into()).into()
    },
    cases: 500,
};

fn any_name_reads_back_from_the_kernels_escapes(name: &[u8]) {
    let path = [b"/a", name, b"z"].concat();
    let escape = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' | b'#' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    let field: &[u8] = &Vec::from_iter(path.iter().flat_map(escape));
    let line = |ids: &[u8]| [ids, field, field, b"rw - fuse", field, b"rw\n"].join(&b' ');
    let mut lines = [ROOT.into(), line(b"3 1 0:3"), line(b"2 3 0:2")];
    dice(name).shuffle(&mut lines);

    let table = MountTable::parse(&lines.concat()).expect("the kernel could have written it");

    let path = OsStr::from_bytes(&path);
    let stack = table.stack(Path::new(path));
    assert!(stack.iter().map(|it| it.id).eq([MountId(3), MountId(2)]));
    for mount in stack {
        assert_eq!(mount.path.as_os_str(), path);
        assert_eq!(mount.root.as_deref().map(Path::as_os_str), Some(path));
    }
}

fn a_table_is_read_whole_or_not_at_all(text: &[u8]) -> bool {
    let table = MountTable::parse(text);
    let mut lines = text.split(|it| *it == b'\n');
    assert_eq!(table.is_ok(), lines.all(|it| MountTable::parse(it).is_ok()));
    let Ok(table) = table else {
        return false;
    };
    for mount in table.all() {
        assert!(table.stack(&mount.path).contains(mount));
        assert_eq!(table.holder(&mount.path), table.top(&mount.path));
    }
    true
}

const JOURNAL_FILE: &str = r#"{"version":1,"driver":"d","boot":"b","volume":"v",
"stage":{"path":"/k/s","medium":"remote","request":"0a01762a0173"},"targets":{
"/k/a":{"medium":"remote","origin":{"staging":{"root":"/"}},"covered":["/k/c"],
"mending":{"at":"2026-01-02T00:00:00Z","first_covered":null},
"restrictions":{"read_only":true,"no_suid":true,"no_dev":false,"no_exec":false}},
"/k/b":{"medium":"local","origin":{"publish":{"request":"0a0176"}},
"restrictions":{"read_only":false,"no_suid":false,"no_dev":true,"no_exec":true}}}}"#;

pub const KUBELET_PATH: Property = Property {
    check: a_path_that_is_ours_stays_inside,
    samples: || {
        owned(&[
            "/pods/uid/volumes/kubernetes.io~csi/pv/mount",
            "//plugins/./kubernetes.io/csi/a..b/..c/globalmount/",
            "/a",
        ])
    },
    cases: 1000,
};

/// `rest` follows the directory's own name.
fn a_path_that_is_ours_stays_inside(rest: &[u8]) -> bool {
    let kubelet = KubeletDir::new(&std::env::temp_dir()).expect("a directory");
    let root = kubelet.path().as_os_str().as_bytes();
    let Some(resolved) = kubelet.resolve(OsStr::from_bytes(&[root, rest].concat())) else {
        return false;
    };
    let names = rest.split(|it| *it == b'/');
    let names = Vec::from_iter(names.filter(|it| !matches!(*it, b"" | b".")));
    assert!(rest.starts_with(b"/") && !names.is_empty() && !names.contains(&&b".."[..]));
    let expected = [&[root][..], &names].concat().join(&b'/');
    assert_eq!(resolved.as_os_str().as_bytes(), expected);
    if let Some(volume) = kubelet.pod_volume(&resolved) {
        assert_eq!(resolved.ancestors().nth(4), Some(&*volume.pod_directory));
    }
    true
}

pub const JOURNAL: Property = Property {
    check: |bytes| a_file_reads_back_as_itself_or_not_at_all(bytes) | only_the_target_moves(bytes),
    samples: || {
        owned(&[
            JOURNAL_FILE,
            "\x0a\x01v\x22\x04/k/a\x3a\x06secret\x7a\x07unknown",
        ])
    },
    cases: 600,
};

fn a_file_reads_back_as_itself_or_not_at_all(bytes: &[u8]) -> bool {
    let Ok(stored) = JournalFile::decode(bytes) else {
        return false;
    };
    let file = stored.encode().expect("it came from JSON");
    assert!(JournalFile::decode(&file).is_ok_and(|it| it == stored));
    let mut dice = dice(bytes);
    for _ in 0..8 {
        let (at, mut damaged) = (dice.usize(..file.len()), file.clone());
        assert!(JournalFile::decode(&file[..at]).is_err(), "torn at {at}");
        damaged[at] ^= 1 << dice.u8(..8);
        let read = JournalFile::decode(&damaged).ok();
        assert!(read.is_none_or(|it| it == stored), "damaged at {at}");
    }
    true
}

/// Of a journaled request, when it is replayed elsewhere.
fn only_the_target_moves(message: &[u8]) -> bool {
    let Ok(mut request) = NodePublishVolumeRequest::decode(message) else {
        assert!(csi::publish_has_secrets(message), "unread, so unsafe");
        return false;
    };
    assert!(request.secrets.is_empty() || csi::publish_has_secrets(message));
    let moved = csi::with_target(message, "/new");
    request.target_path = "/new".to_owned();
    assert!(NodePublishVolumeRequest::decode(&moved[..]).is_ok_and(|it| it == request));
    true
}
