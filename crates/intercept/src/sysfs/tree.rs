//! Keeps the tree on disk, beside the library. A program that may no longer write there, as after `setuid`, uses a
//! directory of its new user's.
//!
//! A tree is named by a hash of its contents and never changes. Programs on different links or hosts therefore get
//! different trees. A tree is renamed into place when complete, so no program sees a partial one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use sys::PerProcess;

use super::contents::{Device, Entry, contents};

pub const PREFIXES: [&str; 2] = ["/sys/class/infiniband", "/dev/infiniband"];
/// A tree this old is removed when another is made. A program that still wants it makes it again.
const STALE: Duration = Duration::from_secs(24 * 60 * 60);

/// The path to use instead of `path`, if that is one of the device's. `describe` is called only if the tree must be
/// written.
pub fn redirect(path: &[u8], describe: impl FnOnce() -> engine::Result<Device>) -> engine::Result<Option<Vec<u8>>> {
    let rest = PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix.as_bytes()));
    if !matches!(rest, Some([] | [b'/' | b'_', ..])) {
        return Ok(None);
    }
    static ROOT: PerProcess<Mutex<Option<PathBuf>>> = PerProcess::new();
    let cached = || ROOT.get().lock().unwrap_or_else(PoisonError::into_inner);
    let known = cached().clone();
    let root = match known.filter(|root| is_readable(root)) {
        Some(root) => root,
        None => {
            let entries = contents(&describe()?);
            let root = library_directory()
                .and_then(|directory| write_tree(&directory, &entries))
                .or_else(|error| {
                    users_directory().and_then(|directory| write_tree(&directory, &entries)).or(Err(error))
                })
                .map_err(engine::Error::system("write the device's files beside the library"))?;
            cached().insert(root).clone()
        }
    };
    Ok(Some([root.as_os_str().as_bytes(), path].concat()))
}

fn write_tree(directory: &Path, entries: &[(String, Entry)]) -> io::Result<PathBuf> {
    let mut hash = DefaultHasher::new();
    entries.hash(&mut hash);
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
    }
}

fn library_directory() -> io::Result<PathBuf> {
    let directory =
        crate::interpose::own_path().and_then(|path| Path::new(OsStr::from_bytes(path.to_bytes())).parent());
    std::path::absolute(directory.ok_or(io::ErrorKind::NotFound)?)
}
