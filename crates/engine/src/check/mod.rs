//! `run --check`: reports what passes on one card and fails on another. Findings belong to the process, as its exit
//! status does. The checks on requests are in `link::check`.

mod site;

use std::collections::HashSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use serde::{Deserialize, Serialize};
pub use site::{Frame, Site};
use sys::{PerProcess, Unpoisoned};
use wire::Lkey;

/// The exit status after a finding. ThreadSanitizer has the same.
pub const EXIT_STATUS: i32 = 66;
/// The name of the file in which `run` or `cluster` collects the findings of all its processes.
pub const FINDINGS_FILE: &str = "softfabric-findings";
/// Further findings of a process are counted and not shown.
const MAX_SHOWN: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    BufferChanged,
    RegionDeregistered,
    RegionUnmapped,
    SendQueueStuck,
    CqTooSmall,
    DestroyWaits,
    NeverFreed,
    FenceMissing,
    BuffersOverlap,
    QueuePairsUnordered,
    ReceiveLate,
    PollMissing,
    TooManyReads,
    ReceivesLost,
}

impl Kind {
    pub const NAMES: [&str; 14] = [
        "buffer-changed",
        "region-deregistered",
        "region-unmapped",
        "send-queue-stuck",
        "cq-too-small",
        "destroy-waits",
        "never-freed",
        "fence-missing",
        "buffers-overlap",
        "queue-pairs-unordered",
        "receive-late",
        "poll-missing",
        "too-many-reads",
        "receives-lost",
    ];

    fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// Whether the check is on, and `--allow` has not named this kind.
    pub fn is_enabled(self) -> bool {
        static ALLOWED: LazyLock<String> = LazyLock::new(|| env::var("SOFTFABRIC_ALLOW").unwrap_or_default());
        is_on() && ALLOWED.split(',').all(|allowed| allowed != self.name())
    }
}

/// Hears of the calls that are checked against the state of all queue pairs.
pub(crate) trait Auditor: Send + Sync {
    fn before_deregistration(&self, lkey: Lkey);

    /// The receive queue with this index has had its first post at its present depth.
    fn after_first_receive(&self, queue: usize, site: &Site);

    /// That queue is being posted to after a message has found it empty.
    fn before_late_receive(&self, queue: usize, site: &Site);
}

/// The names of these fields are those of the JSON of `--check-report`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub message: String,
    pub pid: u32,
    /// Empty once a process has had more findings than are shown.
    pub backtraces: Vec<Call>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    /// What the program did there, such as `posted`.
    pub action: String,
    pub frames: Vec<Frame>,
}

impl Finding {
    /// Those that processes have appended to [`FINDINGS_FILE`].
    pub fn all_in(mut bytes: &[u8]) -> Vec<Self> {
        let next = || {
            let (finding, rest) = postcard::take_from_bytes(bytes).ok()?;
            bytes = rest;
            Some(finding)
        };
        std::iter::from_fn(next).collect()
    }

    fn tell_run(&self) -> Option<()> {
        let path = env::var_os("SOFTFABRIC_FINDINGS")?;
        // Outside a cluster the path leads through `run`'s process id, which may since have become another's.
        if path != agent::cluster::path(FINDINGS_FILE) {
            fs::read_link(&path).ok()?.to_str()?.strip_prefix("/memfd:")?.strip_prefix(FINDINGS_FILE)?;
        }
        fs::File::options().append(true).open(path).ok()?.write_all(&postcard::to_allocvec(self).ok()?).ok()
    }

    fn show(&self) {
        let mut more = String::new();
        for Call { action, frames } in &self.backtraces {
            more += &format!("\n  {action} in pid {} at:", self.pid);
            more.extend(frames.iter().map(|frame| format!("\n    {frame}")));
        }
        crate::report::report_always(format!("check: {}: {}", self.kind, self.message), more);
    }
}

#[derive(Default)]
struct Findings {
    made: Mutex<HashSet<(Kind, u64)>>,
    /// `run` could not be told of one.
    is_unreported: AtomicBool,
}

static FINDINGS: PerProcess<Findings> = PerProcess::new();

pub fn is_on() -> bool {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| crate::settings::is_set("SOFTFABRIC_CHECK"));
    *IS_ON
}

/// Reports a finding, once for each kind and subject. Each site comes with what the program did there.
#[cold]
pub fn find(kind: Kind, subject: u64, what: impl Display, sites: &[(&str, &Site)]) {
    if !kind.is_enabled() {
        return;
    }
    let findings = FINDINGS.get();
    let (is_new, count) = {
        let mut made = findings.made.locked();
        (made.insert((kind, subject)), made.len())
    };
    if !is_new {
        return;
    }
    let call = |&(action, site): &(&str, &Site)| Call { action: action.into(), frames: site.frames() };
    let backtraces = sites.iter().filter(|_| count <= MAX_SHOWN).map(call).collect();
    let finding = Finding { kind: kind.name().into(), message: what.to_string(), pid: std::process::id(), backtraces };
    if finding.tell_run().is_none() {
        findings.is_unreported.store(true, Relaxed);
    }
    if count <= MAX_SHOWN {
        finding.show();
    } else if count == MAX_SHOWN + 1 {
        crate::report::report_always(format!("check: findings after the first {MAX_SHOWN} are not shown"), "");
    }
}

/// Whether this process must show a finding in its own exit status.
pub fn owes_exit_status() -> bool {
    FINDINGS.get().is_unreported.load(Relaxed)
}
