//! Adds the library to the loader's two search lists and to libfabric's. The user's entries are kept, and the entry of
//! an enclosing `run` is replaced.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::library;

fn as_path(entry: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(entry))
}

/// Ours comes last, because sanitizers insist on being first.
pub fn preload(inherited: &OsStr, directory: &Path) -> OsString {
    let ours = directory.join(library::FILE);
    let theirs = inherited.as_bytes().split(|byte| b": ".contains(byte));
    let theirs = theirs.filter(|entry| !entry.is_empty() && !as_path(entry).ends_with(library::FILE));
    join(theirs.chain([ours.as_os_str().as_bytes()]))
}

/// Ours comes first. An empty entry means the working directory, so none may be added or dropped.
pub fn library_path(inherited: &OsStr, directory: &Path) -> OsString {
    let theirs = inherited.as_bytes().split(|&byte| byte == b':');
    let theirs = theirs.filter(|entry| !inherited.is_empty() && !library::is_unpacked_in(as_path(entry)));
    join([directory.as_os_str().as_bytes()].into_iter().chain(theirs))
}

/// Ours comes last. Naming any directory keeps libfabric out of the one that it was built with, so where the user has
/// named none, the usual places stand in for that. A leading `@` and entries that start with `+` are not directories.
pub fn provider_path(inherited: &OsStr, directory: &Path) -> OsString {
    let (marker, list) = inherited.as_bytes().split_at(usize::from(inherited.as_bytes().starts_with(b"@")));
    let theirs = list.split(|&byte| byte == b':');
    let theirs: Vec<_> = theirs.filter(|entry| !entry.is_empty() && !library::is_unpacked_in(as_path(entry))).collect();
    let multiarch = format!("/usr/lib/{}-linux-gnu/libfabric", std::env::consts::ARCH);
    let usual = [&multiarch, "/usr/lib64/libfabric", "/usr/lib/libfabric", "/usr/local/lib/libfabric"];
    let has_none = theirs.iter().all(|entry| entry.starts_with(b"+"));
    let usual = usual.into_iter().filter(|place| has_none && Path::new(place).is_dir()).map(str::as_bytes);
    let list = join(theirs.into_iter().chain(usual).chain([directory.as_os_str().as_bytes()]));
    OsString::from_vec([marker, list.as_bytes()].concat())
}

/// AddressSanitizer stops a program in which a preloaded library comes before it, though ours passes on every call that it
/// replaces. The user's options come after this one, and so win.
pub fn sanitizer_options(inherited: &OsStr) -> OsString {
    const OURS: &[u8] = b"verify_asan_link_order=0";
    let theirs =
        inherited.as_bytes().split(|&byte| byte == b':').filter(|option| !option.is_empty() && *option != OURS);
    join([OURS].into_iter().chain(theirs))
}

fn join<'a>(entries: impl Iterator<Item = &'a [u8]>) -> OsString {
    OsString::from_vec(entries.collect::<Vec<_>>().join(&b':'))
}
