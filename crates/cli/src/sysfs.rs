//! `softfabric sysfs`: keeps a directory that stands for `/sys` with the device in it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use engine::{Adapter, Settings};
use intercept::Device;
use intercept::sysfs::{Entry, own_entries};

use crate::run;

/// The two directories of `/sys` in which devices have entries.
pub const SHARED_DIRECTORIES: [&str; 2] = ["class", "devices"];
pub const INTERVAL: Duration = Duration::from_millis(250);
/// The file by which the command knows a directory of its own, in which it may remove what is out of date.
const MARKER: &str = ".softfabric";
/// A file that changes is written under this name and renamed, so that no reader sees half of it.
const DRAFT: &str = ".draft";

#[derive(clap::Args)]
pub struct Options {
    /// A new or empty directory, or one that this command has written before
    directory: PathBuf,

    /// Write it once and exit
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    flags: run::Flags,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Run(#[from] run::Error),
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error("{} holds other files: give a new or empty directory", .0.display())]
    NotOurs(PathBuf),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
}

pub fn run(options: Options) -> Result<(), Error> {
    // SAFETY: this process has one thread.
    unsafe { run::export(run::variables(options.flags)?) };
    let with_adapter =
        |settings: Settings| Ok((settings.node.as_ref().map(|_| Adapter::open(&settings)).transpose()?, settings));
    let all: Vec<_> = Settings::of_each_device()?.into_iter().map(with_adapter).collect::<engine::Result<_>>()?;
    let describe =
        |(adapter, settings): &(Option<Adapter>, Settings)| Device::of(settings, adapter.as_ref().map(Adapter::subnet));
    let root = &options.directory;
    let failed = |cause| Error::Write(root.clone(), cause);
    fs::create_dir_all(root).map_err(failed)?;
    if !root.join(MARKER).exists() && !names(root).map_err(failed)?.is_empty() {
        return Err(Error::NotOurs(root.clone()));
    }
    fs::write(root.join(MARKER), "").map_err(failed)?;
    loop {
        let devices = all.iter().map(describe).filter_map(Result::transpose).collect::<engine::Result<Vec<_>>>()?;
        link_the_rest(root).and_then(|()| write_devices(root, &devices)).map_err(failed)?;
        if options.once {
            return Ok(());
        }
        std::thread::sleep(INTERVAL);
    }
}

pub fn names(directory: &Path) -> io::Result<BTreeSet<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().into())).collect()
}

/// Whether an entry of [`SHARED_DIRECTORIES`] is one that we write. A real card's classes are hidden.
pub fn is_ours(name: &Path) -> bool {
    ["infiniband", "softfabric"].iter().any(|start| name.to_string_lossy().starts_with(start))
}

/// Everything but the devices is a link into the real `/sys`.
fn link_the_rest(root: &Path) -> io::Result<()> {
    for directory in [""].into_iter().chain(SHARED_DIRECTORIES) {
        let (from, to) = (Path::new("/sys").join(directory), root.join(directory));
        make_directory(&to)?;
        let all = if from.exists() { names(&from)? } else { BTreeSet::new() };
        let is_shared = |name: &Path| directory.is_empty() && SHARED_DIRECTORIES.iter().any(|shared| name == *shared);
        let mut linked = all.into_iter().filter(|name| !is_ours(name) && !is_shared(name));
        linked.try_for_each(|name| put_link(&from.join(&name), &to.join(&name), &root.join(DRAFT)))?;
    }
    Ok(())
}

/// Brings our entries in the [`SHARED_DIRECTORIES`] of `root` up to date.
pub fn write_devices(root: &Path, devices: &[Device]) -> io::Result<()> {
    let (wanted, draft) = (own_entries(devices), root.join(DRAFT));
    for directory in SHARED_DIRECTORIES.map(Path::new) {
        let mut ours = names(&root.join(directory))?.into_iter().filter(|name| is_ours(name));
        ours.try_for_each(|name| remove_stale(root, &directory.join(name), &wanted))?;
    }
    // A class leads to a device only once all of that is there.
    for (path, entry) in wanted.iter().rev().map(|(path, entry)| (root.join(path), entry)) {
        let make_parent = || path.parent().map_or(Ok(()), fs::create_dir_all);
        match entry {
            Entry::Directory => fs::create_dir_all(&path)?,
            Entry::Link(target) => make_parent().and_then(|()| put_link(target.as_ref(), &path, &draft))?,
            Entry::Line(text) if fs::read_to_string(&path).is_ok_and(|old| old.strip_suffix('\n') == Some(text)) => {}
            Entry::Line(text) => {
                make_parent().and_then(|()| remove(&draft))?;
                fs::write(&draft, format!("{text}\n")).and_then(|()| fs::rename(&draft, &path))?;
            }
        }
    }
    Ok(())
}

/// What stays has the kind that is wanted, so nothing is later written through a link.
fn remove_stale(root: &Path, path: &Path, wanted: &BTreeMap<PathBuf, Entry>) -> io::Result<()> {
    let (place, first) = (root.join(path), wanted.range(path.to_owned()..).next());
    let is_directory = |(its, entry): (&PathBuf, &Entry)| its != path || matches!(entry, Entry::Directory);
    match (first.filter(|(its, _)| its.starts_with(path)).map(is_directory), fs::symlink_metadata(&place)?.is_dir()) {
        (Some(true), true) => names(&place)?.iter().try_for_each(|name| remove_stale(root, &path.join(name), wanted)),
        (Some(false), false) => Ok(()),
        _ => remove(&place),
    }
}

fn put_link(target: &Path, link: &Path, draft: &Path) -> io::Result<()> {
    if fs::read_link(link).is_ok_and(|old| old == target) {
        return Ok(());
    }
    remove(draft).and_then(|()| symlink(target, draft)).and_then(|()| fs::rename(draft, link))
}

/// A link in its place is replaced, so that nothing is written or removed through it.
fn make_directory(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
        Ok(())
    } else {
        remove(path).and_then(|()| fs::create_dir(path))
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
