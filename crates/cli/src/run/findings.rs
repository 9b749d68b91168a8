//! Collects the findings of `--check` from all of a run's processes, and writes the file of `--check-report`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use engine::check::{FINDINGS_FILE, Finding};
use rustix::fs::MemfdFlags;
use serde::Serialize;

use super::Error;
use crate::status::display::plural;

/// How every report begins.
const OPENING: &str = "{\n  \"findings\": [";

pub struct Findings {
    file: File,
    report: Option<PathBuf>,
    seed: u64,
    /// The user has not chosen the seed, and so needs to be told it.
    tells_seed: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    findings: &'a [Finding],
    seed: u64,
}

/// A forgotten file name makes the flag take the next word, often the program itself. So only an empty file or an earlier
/// report is ever replaced.
fn check_replaceable(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(found) if !found.is_file() => Ok(()),
        Ok(_) => {
            let mut start = Vec::new();
            File::options().read(true).append(true).open(path)?.take(OPENING.len() as u64).read_to_end(&mut start)?;
            let refusal = "it holds something other than a report of softfabric's, and is left as it is";
            if start.is_empty() || start == OPENING.as_bytes() { Ok(()) } else { Err(io::Error::other(refusal)) }
        }
        Err(_) => tempfile::tempfile_in(std::path::absolute(path)?.parent().ok_or(io::ErrorKind::NotFound)?).map(drop),
    }
}

impl Findings {
    pub fn new(report: Option<PathBuf>, seed: u64, tells_seed: bool) -> Result<Self, Error> {
        report.iter().try_for_each(|file| {
            check_replaceable(file).map_err(|cause| Error::Report { file: file.clone(), cause })
        })?;
        let file =
            rustix::fs::memfd_create(FINDINGS_FILE, MemfdFlags::CLOEXEC).map_err(|errno| Error::Fork(errno.into()))?;
        Ok(Self { file: file.into(), report, seed, tells_seed })
    }

    /// Where this process's descendants append theirs.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// A cluster's processes may not look at its first one's descriptors, so they append to a file with a name.
    pub fn move_to_cluster(&mut self) -> io::Result<PathBuf> {
        let path = agent::cluster::path(FINDINGS_FILE);
        self.file = File::create_new(&path)?;
        Ok(path)
    }

    /// Returns the exit status for a program that has succeeded.
    pub fn conclude(mut self, has_succeeded: bool) -> i32 {
        let (mut bytes, mut lines, mut status) = (Vec::new(), String::new(), 0);
        let _ = self.file.read_to_end(&mut bytes);
        let findings = Finding::all_in(&bytes);
        if let Some(file) = self.report {
            let json = serde_json::to_string_pretty(&Report { findings: &findings, seed: self.seed });
            if let Err(cause) = json.map_err(io::Error::from).and_then(|json| fs::write(&file, json + "\n")) {
                let error = Error::Report { file, cause };
                (lines, status) = (format!("softfabric: {error}\n"), error.exit_status());
            }
        }
        if self.tells_seed && (!has_succeeded || !findings.is_empty()) {
            lines += &format!("softfabric: check: to repeat this order of requests, add --seed {}\n", self.seed);
        }
        if !findings.is_empty() {
            lines += &format!("softfabric: check: {}\n", plural(findings.len() as u64, "finding"));
            status = engine::check::EXIT_STATUS;
        }
        let _ = io::stderr().write_all(lines.as_bytes());
        status
    }
}
