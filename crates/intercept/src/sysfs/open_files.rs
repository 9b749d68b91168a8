//! Keeps a file current while the program has it open, as monitors read a counter again from its start.
//!
//! The C library's streams read without calling anything that could be interposed. So a thread looks at the program's
//! descriptors, and lasts for as long as one of them is such a file.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use sys::{PerProcess, Unpoisoned};

use super::contents::changing;
use crate::Describe;

const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Watch {
    has_thread: bool,
    /// The program may have opened a file since the thread last listed its descriptors.
    has_news: bool,
}

static WATCH: PerProcess<Mutex<Watch>> = PerProcess::new();

fn may_change(path: &str) -> bool {
    path.contains("counters/") || path.ends_with("state")
}

/// The program is about to use this path of the tree at `root`.
pub fn note_use(path: &[u8], root: &Path, describe: Describe) {
    if !str::from_utf8(path).is_ok_and(may_change) {
        return;
    }
    let mut watch = WATCH.get().locked();
    watch.has_news = true;
    if !watch.has_thread {
        // A change of address makes a new tree beside the old one.
        let trees = root.parent().unwrap_or(root).to_owned();
        watch.has_thread = sys::spawn_thread("softfabric-sys", move || keep_current(&trees, describe)).is_ok();
    }
}

fn keep_current(trees: &Path, describe: Describe) {
    let (trees, mut open) = (fs::canonicalize(trees).unwrap_or_else(|_| trees.to_owned()), Vec::new());
    loop {
        std::thread::sleep(INTERVAL);
        if std::mem::take(&mut WATCH.get().locked().has_news) {
            open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        }
        open.retain(|descriptor| place_of(descriptor, &trees).is_some());
        if open.is_empty() {
            let mut watch = WATCH.get().locked();
            if !watch.has_news {
                return watch.has_thread = false;
            }
        } else if let Ok(devices) = describe() {
            let texts = HashMap::from_iter(devices.iter().flat_map(changing));
            // One that has just been closed fails, and is dropped in the next round.
            open.iter().for_each(|descriptor| _ = rewrite(descriptor, &trees, &texts));
        }
    }
}

/// The path within its tree of the file that a descriptor has open, even if a newer file has since replaced that.
fn place_of(descriptor: &Path, trees: &Path) -> Option<String> {
    let target = fs::read_link(descriptor).ok()?;
    let (_tree, place) = target.strip_prefix(trees).ok()?.to_str()?.split_once('/')?;
    Some(place.trim_end_matches(" (deleted)")).filter(|place| may_change(place)).map(str::to_owned)
}

fn rewrite(descriptor: &Path, trees: &Path, texts: &HashMap<String, String>) -> io::Result<()> {
    // The program may reuse the number at any moment, so the file is held before it is identified.
    let held = File::options().read(true).custom_flags(libc::O_PATH).open(descriptor)?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
    let line =
        format!("{}\n", place_of(&path, trees).and_then(|place| texts.get(&place)).ok_or(io::ErrorKind::NotFound)?);
    if fs::read(&path)? != line.as_bytes() {
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        let file = File::options().write(true).open(&path)?;
        file.set_permissions(Permissions::from_mode(0o444))?;
        file.write_all_at(line.as_bytes(), 0)?;
        file.set_len(line.len() as u64)?;
    }
    Ok(())
}
