//! The mount table, from `/proc/self/mountinfo`. Reading it touches no mounted file system.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Bound;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::runtime::lock;
use crate::safety::{Device, Medium, Mount, MountId, RepairError, RepairResult, Restrictions};

/// Parses the table again only when the kernel says that it has changed.
pub struct MountInfo(Mutex<(File, Option<Arc<MountTable>>)>);

impl MountInfo {
    pub fn open() -> io::Result<Self> {
        let file = File::open("/proc/self/mountinfo")?;
        Ok(Self(Mutex::new((file, None))))
    }

    /// As [`Self::read`], with the error that a repair reports.
    pub fn current(&self) -> RepairResult<Arc<MountTable>> {
        self.read()
            .map_err(|error| RepairError::cannot("read the mount table", error))
    }

    /// Gives the same `Arc` for as long as nothing is mounted or unmounted.
    pub fn read(&self) -> io::Result<Arc<MountTable>> {
        let (file, cached) = &mut *lock(&self.0);
        let mut changes = [PollFd::new(file.as_fd(), PollFlags::POLLPRI)];
        let unchanged = poll(&mut changes, PollTimeout::ZERO) == Ok(0);
        if let Some(table) = cached.take().filter(|_| unchanged) {
            return Ok(Arc::clone(cached.insert(table)));
        }
        let mut text = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut text)?;
        let table = Arc::new(MountTable::parse(&text)?);
        Ok(Arc::clone(cached.insert(table)))
    }
}

/// The mounts that a path leads to. Those hidden by a mount on a directory above are left out.
#[derive(Debug, Default)]
pub struct MountTable(BTreeMap<PathBuf, Vec<Mount>>);

impl MountTable {
    /// A line that we cannot read might be the very mount that matters, so it fails the whole table.
    pub fn parse(text: &[u8]) -> io::Result<Self> {
        let mut unplaced: BTreeMap<PathBuf, Vec<(MountId, Mount)>> = BTreeMap::new();
        let mut ids = BTreeSet::new();
        let lines = text.split(|it| *it == b'\n').filter(|it| !it.is_empty());
        for (number, line) in (1..).zip(lines) {
            let malformed = || io::Error::other(format!("line {number} of mountinfo is malformed"));
            let (parent, mount) = parse_line(line).ok_or_else(malformed)?;
            ids.insert(mount.id);
            let at_path = unplaced.entry(mount.path.clone()).or_default();
            at_path.push((parent, mount));
        }
        let mut table = Self::default();
        // A directory sorts before what is in it, so the mount that holds a path is placed first.
        for (path, mut candidates) in unplaced {
            let mut below = table.holder(&path).map(|it| it.id);
            let mut stack = Vec::new();
            while let Some(next) = candidates.iter().position(|(parent, mount)| match below {
                Some(below) => *parent == below,
                None => *parent == mount.id || !ids.contains(parent),
            }) {
                let (_, mount) = candidates.swap_remove(next);
                below = Some(mount.id);
                stack.push(mount);
            }
            if !stack.is_empty() {
                table.0.insert(path, stack);
            }
        }
        Ok(table)
    }

    /// Lowest first.
    pub fn stack(&self, path: &Path) -> &[Mount] {
        self.0.get(path).map_or(&[], Vec::as_slice)
    }

    pub fn top(&self, path: &Path) -> Option<&Mount> {
        self.stack(path).last()
    }

    /// The mount that `path` lies in.
    pub fn holder(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().find_map(|it| self.top(it))
    }

    /// Whether `path` lies in a shared mount, so that we and the host see each other's mounts there.
    pub fn is_shared(&self, path: &Path) -> bool {
        self.holder(path).is_some_and(|it| it.peer_group.is_some())
    }

    /// The top mounts of the paths beneath `directory`.
    pub fn beneath<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a Mount> {
        self.0
            .range::<Path, _>((Bound::Excluded(directory), Bound::Unbounded))
            .take_while(move |(path, _)| path.starts_with(directory))
            .filter_map(|(_, stack)| stack.last())
    }

    /// The mount at a staging path, or else beneath it, where Ceph's RBD driver puts it.
    pub fn at_or_beneath<'a>(&'a self, path: &'a Path) -> Option<&'a Mount> {
        self.top(path).or_else(|| self.beneath(path).next())
    }

    pub fn all(&self) -> impl Iterator<Item = &Mount> {
        self.0.values().flatten()
    }

    pub fn peers<'a>(&'a self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        self.all().filter(move |it| {
            it.id != mount.id && it.peer_group.is_some() && it.peer_group == mount.peer_group
        })
    }

    /// Whether `bind` shows the very directory at `path`, on which nothing is mounted.
    pub fn is_bind_of_bare(&self, bind: &Mount, path: &Path) -> bool {
        let bare = self.holder(path).filter(|it| it.path != path);
        let root_in = |it: &Mount| Some(it.root.as_ref()?.join(path.strip_prefix(&it.path).ok()?));
        let root = bare.filter(|it| it.device == bind.device).and_then(root_in);
        root.is_some() && root == bind.root
    }
}

/// Reads `id parent major:minor root path options [tag...] - type source options`, and gives the
/// parent with the mount.
fn parse_line(line: &[u8]) -> Option<(MountId, Mount)> {
    let mut fields = line.split(|it| *it == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let (id, parent) = (word()?.parse().ok()?, word()?.parse().ok()?);
    let (major, minor) = word()?.split_once(':')?;
    let device = Device {
        major: major.parse().ok()?,
        minor: minor.parse().ok()?,
    };
    let (root, path, options) = (fields.next()?, fields.next()?, fields.next()?);
    let tags: Vec<_> = fields.by_ref().take_while(|it| *it != b"-").collect();
    let (kind, source) = (String::from_utf8_lossy(fields.next()?), fields.next()?);

    let has = |option: &[u8]| options.split(|it| *it == b',').any(|it| it == option);
    let shared = tags.iter().find_map(|it| it.strip_prefix(b"shared:"));
    // NFS always gives its root as "/", and the real one after the server's name.
    let exported = source.windows(2).position(|it| it == b":/");
    let root = match exported.filter(|_| kind.starts_with("nfs")) {
        Some(colon) => source.get(colon + 1..)?,
        None => root,
    };
    let mount = Mount {
        id: MountId(id),
        path: unescaped(path),
        device,
        root: (!root.ends_with(b"//deleted")).then(|| unescaped(root)),
        is_nfs: kind.starts_with("nfs"),
        medium: Medium::of(&kind, source),
        restrictions: Restrictions {
            read_only: has(b"ro"),
            no_suid: has(b"nosuid"),
            no_dev: has(b"nodev"),
            no_exec: has(b"noexec"),
        },
        peer_group: shared.and_then(|it| str::from_utf8(it).ok()?.parse().ok()),
    };
    Some((MountId(parent), mount))
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescaped(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        let (byte, rest) = match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(lines: &str) -> MountTable {
        let root = "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n";
        MountTable::parse(format!("{root}{lines}").as_bytes()).unwrap()
    }

    fn only(line: &str) -> Mount {
        table(line).all().nth(1).unwrap().clone()
    }

    fn ids(table: &MountTable, path: &str) -> Vec<u64> {
        let stack = table.stack(Path::new(path));
        stack.iter().map(|it| it.id.0).collect()
    }

    #[test]
    fn reads_escaped_paths_options_and_tags() {
        let mount = only(r"7 1 0:50 /a\040b /x\134\012y ro,nodev master:2 shared:9 - fuse.s3  rw");
        assert_eq!(mount.path, Path::new("/x\\\ny"));
        assert_eq!(mount.root, Some("/a b".into()));
        assert_eq!(mount.peer_group, Some(9));
        let expected = Restrictions {
            read_only: true,
            no_dev: true,
            ..Restrictions::default()
        };
        assert_eq!(mount.restrictions, expected);
    }

    #[test]
    fn only_fuse_and_network_mounts_with_no_disk_behind_them_are_remote() {
        for (kind, medium) in [
            ("fuse.glusterfs host:/volume", Medium::Remote),
            ("fuse /dev/fuse", Medium::Remote),
            ("nfs4 host:/export", Medium::Remote),
            ("fuse.ext4 /dev/sdb", Medium::Local),
            ("fuseblk /dev/sdb", Medium::Local),
            ("btrfs /dev/sdb", Medium::Local),
            ("fusectl none", Medium::Local),
            ("newfs host:/export", Medium::Local),
        ] {
            let mount = only(&format!("7 1 0:50 / /x rw - {kind} rw"));
            assert_eq!(mount.medium, medium, "{kind}");
        }
    }

    #[test]
    fn knows_which_directory_a_bind_shows() {
        let root = |line| only(line).root;
        assert_eq!(root("7 1 0:50 /a//deleted /x rw - fuse s rw"), None);
        let nfs = "7 1 0:50 / /x rw - nfs4 [fd00::1]:/export/sub rw";
        assert_eq!(root(nfs), Some("/export/sub".into()));
    }

    #[test]
    fn stacks_by_parent_and_leaves_out_what_is_hidden() {
        let table = table(
            "5 4 0:51 / /k/x rw - fuse s rw\n\
             3 1 0:50 / /k/x rw - fuse s rw\n\
             4 2 0:50 / /k/x rw - fuse s rw\n\
             6 4 0:52 / /k/x/sub rw - fuse s rw\n\
             2 1 8:1 /k /k rw - ext4 /dev/sda1 rw\n\
             8 1 0:53 / /k.other rw - tmpfs s rw",
        );
        assert_eq!(ids(&table, "/k/x"), [4, 5]);
        assert_eq!(ids(&table, "/k/x/sub"), [0; 0]);
        let beneath: Vec<_> = table.beneath(Path::new("/k")).map(|it| it.id.0).collect();
        assert_eq!(beneath, [5]);
    }

    #[test]
    fn tells_a_bind_of_a_bare_directory() {
        let bind = "7 1 8:1 /stage /target rw - ext4 /dev/sda1 rw\n";
        let is_bare = |lines: &str, path| {
            let table = table(lines);
            table.is_bind_of_bare(table.top(Path::new("/target")).unwrap(), Path::new(path))
        };
        assert!(is_bare(bind, "/stage"));
        assert!(!is_bare(bind, "/other"));
        let mounted = format!("{bind}8 1 8:1 /stage /stage rw - ext4 /dev/sda1 rw");
        assert!(!is_bare(&mounted, "/stage"));
    }

    #[test]
    fn a_malformed_line_fails_the_table() {
        for line in ["x", "7 1 0:50 / /x rw", "7 1 50 / /x rw - fuse s rw"] {
            assert!(MountTable::parse(line.as_bytes()).is_err(), "{line}");
        }
    }
}
