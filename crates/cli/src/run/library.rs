//! Unpacks the embedded library into a directory that only this user can change.
//!
//! Root's programs may change their user and then load the library again, so root's copy lies where anyone can read it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::process::{geteuid, umask};

const EMBEDDED: (&[u8], &str) = embed::library!();
static CONTENTS: &[u8] = EMBEDDED.0;
const HASH: &str = EMBEDDED.1;

pub const FILE: &str = "libsoftfabric-dropin.so";

/// The other file names of the library. All lead to one inode, so the loader makes one instance.
const ALIASES: &[&str] = &[
    "libibverbs.so.1",
    "libibverbs.so",
    "librdmacm.so.1",
    "librdmacm.so",
    "libibumad.so.3",
    "libibumad.so",
    "libmlx5.so.1",
    "libefa.so.1",
    // libfabric loads each file of FI_PROVIDER_PATH whose name ends so.
    "libsoftfabric-fi.so",
];

#[derive(Debug, thiserror::Error)]
enum Unusable {
    #[error("the loader cannot take a path with a space, colon, semicolon or dollar sign")]
    Separator,
    #[error("its file system is mounted noexec")]
    NoExec,
    #[error("another user can change {0}")]
    Untrusted(PathBuf),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Every place that was tried, and why it would not do.
#[derive(Debug, thiserror::Error)]
pub struct NoDirectory(Vec<(PathBuf, Unusable)>);

impl fmt::Display for NoDirectory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nowhere to unpack the library; set XDG_CACHE_HOME to a directory of your own")?;
        self.0.iter().try_for_each(|(place, why)| write!(f, "\n  {}: {why}", place.display()))
    }
}

/// Returns the directory that holds the library and its aliases.
pub fn unpack() -> Result<PathBuf, NoDirectory> {
    let inherited = umask(Mode::RWXG | Mode::RWXO);
    let mut refused = Vec::new();
    let suits = |place: &PathBuf| !geteuid().is_root() || is_open_to_all(place);
    let mut places = candidates().filter(suits).chain(candidates().filter(|place| !suits(place)));
    let found = places.find_map(|place| unpack_under(&place).map_err(|why| refused.push((place, why))).ok());
    umask(inherited);
    found.ok_or(NoDirectory(refused))
}

pub fn is_unpacked_in(directory: &Path) -> bool {
    directory.is_absolute() && directory.join(FILE).exists()
}

fn candidates() -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let chosen = [cache, variable("XDG_RUNTIME_DIR"), variable("TMPDIR")];
    chosen.into_iter().flatten().chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from))
}

/// Whether every user can pass through it. One that is missing would be made private.
fn is_open_to_all(place: &Path) -> bool {
    let lets_pass = |ancestor: &Path| fs::metadata(ancestor).is_ok_and(|metadata| metadata.mode() & 0o001 != 0);
    place.canonicalize().is_ok_and(|place| place.ancestors().all(lets_pass))
}

fn unpack_under(place: &Path) -> Result<PathBuf, Unusable> {
    if let (false, Some(parent)) = (place.exists(), place.parent()) {
        // Checked first, so that `sudo` with the caller's HOME leaves nothing of root's there.
        check_ancestors(&parent.canonicalize()?)?;
        allow_existing(DirBuilder::new().mode(0o700).create(place))?;
    }
    let place = place.canonicalize()?;
    if place.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte)) {
        return Err(Unusable::Separator);
    }
    if statvfs(&place).map_err(io::Error::from)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(Unusable::NoExec);
    }
    check_ancestors(&place)?;
    let ours = private_directory(place.join(format!("softfabric-{}", geteuid().as_raw())))?;
    let directory = private_directory(ours.join(HASH))?;
    fill(&directory)?;
    if geteuid().is_root() {
        for path in [&directory.join(FILE), &directory, &ours] {
            if fs::metadata(path)?.mode() & 0o777 != 0o755 {
                fs::set_permissions(path, Permissions::from_mode(0o755))?;
            }
        }
    }
    Ok(directory)
}

/// Whoever can rename a directory on the path can put other code in the library's place.
fn check_ancestors(place: &Path) -> Result<(), Unusable> {
    // In a user namespace the administrator appears under another number.
    let trusted = [geteuid().as_raw(), 0, fs::metadata("/")?.uid()];
    for ancestor in place.ancestors() {
        let metadata = fs::metadata(ancestor)?;
        let open_to_others = metadata.mode() & 0o022 != 0 && metadata.mode() & libc::S_ISVTX == 0;
        if open_to_others || !trusted.contains(&metadata.uid()) {
            return Err(Unusable::Untrusted(ancestor.to_owned()));
        }
    }
    Ok(())
}

fn private_directory(path: PathBuf) -> Result<PathBuf, Unusable> {
    allow_existing(DirBuilder::new().mode(0o700).create(&path))?;
    let metadata = fs::symlink_metadata(&path)?;
    let private = metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0;
    if private { Ok(path) } else { Err(Unusable::Untrusted(path)) }
}

/// Adds whatever is missing. A crash may have cut the file short, and a cleaner of /tmp may have taken any part.
fn fill(directory: &Path) -> io::Result<()> {
    let path = directory.join(FILE);
    let length = fs::metadata(&path).ok().map(|metadata| metadata.len());
    if length != Some(CONTENTS.len() as u64) {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(CONTENTS)?;
        // Of concurrent first runs only one may succeed: a program that saw two inodes would load two instances.
        let placed = if length.is_some() { file.persist(&path) } else { file.persist_noclobber(&path) };
        allow_existing(placed.map(drop).map_err(|failure| failure.error))?;
    }
    ALIASES.iter().try_for_each(|alias| allow_existing(symlink(FILE, directory.join(alias))))
}

fn allow_existing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
