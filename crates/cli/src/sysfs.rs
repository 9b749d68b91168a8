//! `softfabric sysfs`: keeps a directory that stands for `/sys` with the device in it.
//!
//! The library knows what `/sys` shows. So the command starts itself again under the library, and copies from there.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use crate::run;

const INTERVAL: Duration = Duration::from_millis(250);
/// The file by which the command knows a directory of its own, in which it may remove what is out of date.
const MARKER: &str = ".softfabric";
/// Set in the process that has the library.
const COPYING: &str = "SOFTFABRIC_SYSFS_COPYING";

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
    #[error("{} holds other files: give a new or empty directory", .0.display())]
    NotOurs(PathBuf),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
}

pub fn run(options: Options) -> Result<(), Error> {
    if env::var_os(COPYING).is_none() {
        let program = env::current_exe().map_err(run::Error::OwnPath)?;
        let mut command = std::process::Command::new(&program);
        let cause = command.args(env::args_os().skip(1)).envs(run::variables(options.flags)?).env(COPYING, "1").exec();
        return Err(run::Error::Exec { program: program.into(), cause }.into());
    }
    let root = &options.directory;
    let failed = |cause| Error::Write(root.clone(), cause);
    fs::create_dir_all(root).map_err(failed)?;
    if !root.join(MARKER).exists() && !names(root).map_err(failed)?.is_empty() {
        return Err(Error::NotOurs(root.clone()));
    }
    fs::write(root.join(MARKER), "").map_err(failed)?;
    loop {
        copy_sys(root).map_err(failed)?;
        if options.once {
            return Ok(());
        }
        std::thread::sleep(INTERVAL);
    }
}

fn names(directory: &Path) -> io::Result<BTreeSet<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().into())).collect()
}

/// Everything but the device is a link into the real `/sys`.
fn copy_sys(root: &Path) -> io::Result<()> {
    let draft = root.join(".draft");
    let link_all = |directory: &str, is_copied: &dyn Fn(&str) -> bool| {
        let (from, to) = (Path::new("/sys").join(directory), root.join(directory));
        make_directory(&to)?;
        let all = if from.exists() { names(&from)? } else { BTreeSet::new() };
        let mut linked = all.into_iter().filter(|name| !is_copied(&name.to_string_lossy()));
        linked.try_for_each(|name| put_link(&from.join(&name), &to.join(&name), &draft))
    };
    link_all("", &|name| matches!(name, "class" | "devices"))?;
    link_all("class", &|name| name.starts_with("infiniband"))?;
    link_all("devices", &|_| false)?;
    // The library's tree is a directory of ordinary files, which lies above this one.
    let tree = fs::canonicalize("/sys/class/infiniband/../..")?;
    let further = (1..engine::limits::MAX_DEVICES).map(|index| format!("devices/softfabric.{index}"));
    let own = ["devices/softfabric", "class/infiniband", "class/infiniband_verbs", "class/infiniband_mad"];
    for part in further.chain(own.map(String::from)) {
        if tree.join(&part).exists() {
            copy(&tree.join(&part), &root.join(&part), &draft)
        } else {
            remove(&root.join(&part))
        }?;
    }
    Ok(())
}

/// Makes `to` like `from`. A file that changes is written as `draft` and renamed, so that no reader sees half of it.
fn copy(from: &Path, to: &Path, draft: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(from)?.file_type();
    if kind.is_symlink() {
        put_link(&fs::read_link(from)?, to, draft)
    } else if kind.is_dir() {
        make_directory(to)?;
        let wanted = names(from)?;
        names(to)?.difference(&wanted).try_for_each(|stale| remove(&to.join(stale)))?;
        wanted.iter().try_for_each(|name| copy(&from.join(name), &to.join(name), draft))
    } else {
        let bytes = fs::read(from)?;
        if fs::read(to).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        remove(draft).and_then(|()| fs::write(draft, bytes)).and_then(|()| fs::rename(draft, to))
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
