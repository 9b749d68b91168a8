//! Starts programs on hosts, and reaps every process of the cluster.

use std::collections::HashMap;
use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Mutex;

use rustix::process::{Resource, Rlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use sys::Unpoisoned;

use super::control::Launch;
use super::host::Machine;
use super::{Plan, environment};
use crate::run::supervisor::{self, Signals};

/// What `ip`, `tc`, `nft`, `tcpdump` and `mount` need.
const ADMINISTRATION: [CapabilitySet; 3] = [CapabilitySet::NET_ADMIN, CapabilitySet::NET_RAW, CapabilitySet::SYS_ADMIN];

type OnEnd = Box<dyn FnOnce(ExitStatus) + Send>;

/// Whose signals a program gets from a terminal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Session {
    OfCluster,
    Own,
}

pub struct Programs {
    /// Held from before a start until its entry is made, so that no child is reaped unknown.
    running: Mutex<HashMap<libc::pid_t, OnEnd>>,
    own_path: PathBuf,
    /// These three are as the command had them.
    signals: Signals,
    descriptors: Rlimit,
    directory: OsString,
}

fn keep_capabilities() -> io::Result<()> {
    let sets =
        CapabilitySets { inheritable: CapabilitySet::from_iter(ADMINISTRATION), ..rustix::thread::capabilities(None)? };
    rustix::thread::set_capabilities(None, sets)?;
    Ok(ADMINISTRATION
        .into_iter()
        .try_for_each(|kept| rustix::thread::configure_capability_in_ambient_set(kept, true))?)
}

impl Programs {
    pub fn new(signals: Signals) -> io::Result<Self> {
        let (descriptors, directory) =
            (rustix::process::getrlimit(Resource::Nofile), std::env::current_dir().unwrap_or_default());
        Ok(Self {
            running: Mutex::default(),
            own_path: std::env::current_exe()?,
            signals,
            descriptors,
            directory: directory.into(),
        })
    }

    /// Starts it under `softfabric run`, and returns its id.
    pub fn start(
        &self,
        (plan, machine): (&Plan, &Machine),
        launch: Launch,
        (session, [stdin, stdout, stderr]): (Session, [Stdio; 3]),
        on_end: impl FnOnce(ExitStatus) + Send + 'static,
    ) -> io::Result<libc::pid_t> {
        let Launch { command: words, mut variables, directory, umask, is_admin, .. } = launch;
        variables.retain(|(name, _)| environment::WITHHELD.iter().all(|withheld| name != withheld));
        let path = environment::search_path(variables.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value));
        let mut command = Command::new(&self.own_path);
        command.args(["run", "--"]).args(words).stdin(stdin).stdout(stdout).stderr(stderr).env_clear();
        command
            .envs(plan.defaults.iter().cloned())
            .envs(variables)
            .envs(environment::of_host(plan, machine.host))
            .env("PATH", path);

        let (namespaces, signals, descriptors) = (machine.namespaces.clone(), self.signals, self.descriptors);
        let (is_first_directory, directory) = (directory == self.directory, CString::new(directory.as_bytes())?);
        let prepare = move || {
            namespaces.enter()?;
            match (is_first_directory, &namespaces.directory) {
                (true, Some(first)) => rustix::process::fchdir(first)?,
                (true, None) => {}
                (false, _) => rustix::process::chdir(&*directory)?,
            }
            (session == Session::Own).then(rustix::process::setsid).transpose()?;
            is_admin.then(keep_capabilities).transpose()?;
            rustix::process::umask(rustix::fs::Mode::from_bits_retain(umask));
            signals.restore();
            Ok(rustix::process::setrlimit(Resource::Nofile, descriptors)?)
        };
        let mut running = self.running.locked();
        // SAFETY: `prepare` only makes system calls.
        let pid = unsafe { command.pre_exec(prepare) }.spawn()?.id() as libc::pid_t;
        running.insert(pid, Box::new(on_end));
        Ok(pid)
    }

    /// Signals a program, or with [`Session::Own`] its group, unless it has been reaped and its id may be another's.
    pub fn signal(&self, pid: libc::pid_t, session: Session, signal: libc::c_int) {
        if self.running.locked().contains_key(&pid) {
            supervisor::kill(if session == Session::Own { -pid } else { pid }, signal);
        }
    }

    pub fn reap(&self) {
        let mut running = self.running.locked();
        while let Some((pid, status)) = supervisor::reap() {
            running.remove(&pid).into_iter().for_each(|on_end| on_end(status));
        }
    }
}
