//! Keeps the tree on disk, beside the library. A program that may no longer write there, as after `setuid`, uses a
//! directory of its new user's.
//!
//! A tree is named by a hash of its fabric and of all but the port's state and counters. Programs on different links or
//! hosts therefore get different trees, and a new address gives a new one. A tree, and later each file that changes, is
//! renamed into place when complete, so no program sees a partial one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use sys::PerProcess;

use super::contents::{Entry, LISTING, PEER_MEMORY, WITH_GPU, changing, contents};
use crate::{Describe, Device};

/// A program that reads many files in a row has the device described only this often.
const FRESH: Duration = Duration::from_millis(10);
/// A tree this old is removed when another is made. A program that still wants it makes it again.
const STALE: Duration = Duration::from_secs(24 * 60 * 60);

/// Where `path` lies in a tree, if it is one of the device's. `/sys/class` itself is that only for a call that `lists` it.
fn place_of(path: &[u8], lists: bool) -> Option<&[u8]> {
    let is_ours = |name: &[u8]| matches!(name.strip_prefix(b"infiniband"), Some([] | [b'/' | b'_', ..]));
    let of_interface = |class: &[u8]| {
        let rest = class.strip_prefix(b"net/")?.splitn(2, |&byte| byte == b'/').nth(1)?;
        rest.strip_prefix(b"device/").map(is_ours)
    };
    match path.strip_prefix(b"/sys/class") {
        Some([] | [b'/']) => lists.then_some(LISTING.as_bytes()),
        Some([b'/', class @ ..]) => (is_ours(class) || of_interface(class) == Some(true)).then(|| &path[1..]),
        _ => path.strip_prefix(b"/dev/").filter(|name| is_ours(name)).map(|_| &path[1..]),
    }
}

/// The path to use instead of `path`, if that is one of the device's.
pub fn redirect(path: &[u8], lists: bool, describe: Describe) -> engine::Result<Option<Vec<u8>>> {
    let is_of_gpu = PEER_MEMORY.iter().any(|module| path.starts_with(module.as_bytes()));
    let in_tree =
        is_of_gpu.then(|| [if sys::cuda::is_loaded() { WITH_GPU } else { "absent" }.as_bytes(), path].concat());
    let Some(place) = in_tree.as_deref().or_else(|| place_of(path, lists)) else { return Ok(None) };
    static ROOT: PerProcess<Mutex<Option<(PathBuf, Instant)>>> = PerProcess::new();
    let cached = || ROOT.get().lock().unwrap_or_else(PoisonError::into_inner);
    let known = cached().clone().filter(|(root, _)| is_readable(root));
    let root = match known {
        Some((root, written)) if written.elapsed() < FRESH => root,
        _ => {
            // A program that has lost the means to describe the device, or to write, keeps the tree that it has.
            let root = current_tree(describe).or_else(|error| known.map(|(root, _)| root).ok_or(error))?;
            cached().insert((root, Instant::now())).0.clone()
        }
    };
    super::open_files::note_use(place, &root, describe);
    Ok(Some([root.as_os_str().as_bytes(), b"/", place].concat()))
}

fn current_tree(describe: Describe) -> engine::Result<PathBuf> {
    let failed = engine::Error::system("write the device's files beside the library");
    let devices = describe()?;
    let write_in =
        |directory: PathBuf| write_tree(&directory, &devices).and_then(|root| update(&root, &devices).map(|()| root));
    library_directory()
        .and_then(write_in)
        .or_else(|error| users_directory().and_then(write_in).or(Err(error)))
        .map_err(failed)
}

fn update(root: &Path, devices: &[Device]) -> io::Result<()> {
    for (path, text) in devices.iter().flat_map(changing) {
        let (path, line) = (root.join(path), text + "\n");
        if fs::read(&path).ok().as_deref() != Some(line.as_bytes()) {
            let mut draft =
                tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o444)).tempfile_in(root)?;
            draft.write_all(line.as_bytes())?;
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            draft.persist(path)?;
        }
    }
    Ok(())
}

fn write_tree(directory: &Path, devices: &[Device]) -> io::Result<PathBuf> {
    let (entries, mut hash) = (contents(devices), DefaultHasher::new());
    (devices.first().map(|device| device.fabric.to_string()), &entries).hash(&mut hash);
    let trees = directory.join("devices");
    let root = trees.join(format!("{:016x}", hash.finish()));
    if is_readable(&root) {
        return Ok(root);
    }
    let is_stale = |old: &fs::DirEntry| old.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|age| *age > STALE);
    for old in fs::read_dir(&trees).into_iter().flatten().flatten().filter(|old| is_stale(old).is_some()) {
        let _ = fs::remove_dir_all(old.path());
    }
    fs::create_dir_all(&trees)?;
    let draft = tempfile::tempdir_in(&trees)?;
    entries.iter().try_for_each(|(path, entry)| write(&draft.path().join(path), entry))?;
    // Another process may have written the same tree meanwhile.
    fs::rename(&draft, &root).or_else(|error| if is_readable(&root) { Ok(()) } else { Err(error) })?;
    Ok(root)
}

fn is_readable(root: &Path) -> bool {
    root.join("sys/class").exists()
}

fn users_directory() -> io::Result<PathBuf> {
    // SAFETY: it has no precondition.
    let user = unsafe { libc::geteuid() };
    let path = PathBuf::from(format!("/tmp/softfabric-{user}"));
    let _ = fs::DirBuilder::new().mode(0o700).create(&path);
    let found = fs::symlink_metadata(&path)?;
    let is_private = found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0;
    if is_private { Ok(path) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn write(path: &Path, entry: &Entry) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match entry {
        Entry::Line(text) => writeln!(File::options().write(true).create_new(true).mode(0o444).open(path)?, "{text}"),
        Entry::Link(target) => symlink(target, path),
        Entry::Directory => fs::create_dir_all(path),
    }
}

fn library_directory() -> io::Result<PathBuf> {
    let directory =
        crate::interpose::own_path().and_then(|path| Path::new(OsStr::from_bytes(path.to_bytes())).parent());
    std::path::absolute(directory.ok_or(io::ErrorKind::NotFound)?)
}
