//! The cluster's first process: brings the hosts up, runs the program, and judges how it has ended.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use agent::cluster::{CAPTURE, HostState, path};
use engine::{Host, Period};

use super::control::Launch;
use super::programs::{Programs, Session};
use super::server::Server;
use super::{Error, Plan, files, output};
use crate::fault::{self, Fault};
use crate::run::supervisor::{self, Caught, Signals};
use crate::run::verdict::Verdict;

/// How long programs get to end by themselves after one of [`ENDING`].
const GRACE: Duration = Duration::from_secs(3);
const ENDING: [libc::c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

pub struct Job {
    /// Empty for a shell.
    pub command: Vec<OsString>,
    pub is_on_each: bool,
    pub is_quiet: bool,
    pub capture: Option<PathBuf>,
    pub schedule: Vec<(Fault, Period)>,
    pub verdict: Verdict,
}

enum Event {
    Ended(Host, ExitStatus),
    Signal(Caught),
    /// The programs have not ended in the time after this signal.
    Overdue(libc::c_int),
}

pub fn say(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("softfabric: cluster: {line}\n").as_bytes());
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    std::thread::Builder::new().spawn(work).map(drop).map_err(Error::system("start a thread"))
}

pub fn run(mut plan: Plan, mut job: Job, beacon: UnixListener, signals: Signals) -> Result<ExitStatus, Error> {
    let programs = Programs::new(signals).map_err(crate::run::Error::OwnPath)?;
    let command = super::on::or_shell(job.command.clone());
    let launches = plan.hosts().take(if job.is_on_each { usize::MAX } else { 1 });
    let launches = Vec::from_iter(launches.map(|host| Launch::like_us(host, command.clone())));
    files::set_up_cluster(&plan).map_err(Error::system("mount the cluster's /proc, /dev/shm and /etc/hosts"))?;
    if let Some(findings) = &mut job.verdict.findings {
        plan.variables
            .push(("SOFTFABRIC_FINDINGS", findings.move_to_cluster().map_err(Error::system("make a file"))?.into()));
    }
    let server = Server::start(plan, programs, beacon)?;
    let capture = job.capture.as_deref().map(crate::run::capture::start).transpose()?;
    if let Some(file) = &job.capture {
        std::path::absolute(file)
            .and_then(|file| std::os::unix::fs::symlink(file, path(CAPTURE)))
            .map_err(Error::system("make a link"))?;
    }
    for plan in std::mem::take(&mut job.schedule) {
        // A fault that is given from the start must be in place before the program is.
        let (server, is_timed) = (server.clone(), plan.1 != Period::default());
        let follow = move || _ = fault::follow(plan, |step| Ok(server.inject(step)?)).inspect_err(|error| say(error));
        if is_timed { spawn(follow)? } else { follow() }
    }
    if job.command.is_empty() && !job.is_quiet {
        let last = server.plan.hosts;
        say(format_args!(
            "this is host1 of {last}. Reach the others with `ssh host{last}`. Leaving this shell ends them all"
        ));
    }

    let status = run_programs(&server, launches, &job, signals)?;
    if matches!(status.code(), Some(126 | 127)) && which::which(&command[0]).is_err() {
        capture.map(crate::run::capture::Started::undo).transpose()?;
    }
    let pairs = server.plan.hosts().flat_map(|from| server.plan.hosts().map(move |to| (from, to)));
    Ok(job.verdict.conclude(status, pairs.map(|(from, to)| server.table.sent(from, to)).sum()))
}

/// Returns the status of the first to fail, once they have all ended and so has every other process.
fn run_programs(server: &Arc<Server>, launches: Vec<Launch>, job: &Job, signals: Signals) -> Result<ExitStatus, Error> {
    let ((events, queue), mut pids, mut copiers) = (mpsc::channel(), Vec::new(), Vec::new());
    let (reaper, caught) = (server.clone(), events.clone());
    spawn(move || {
        loop {
            match signals.next() {
                Caught { signal: libc::SIGCHLD, .. } => reaper.programs.reap(),
                Caught { signal: libc::SIGPIPE, .. } => {}
                other => _ = caught.send(Event::Signal(other)),
            }
        }
    })?;
    for launch in launches {
        let (host, ended, mut streams) = (launch.host, events.clone(), [(); 3].map(|()| Stdio::inherit()));
        if job.is_on_each {
            let pipes =
                output::labelled(host, io::stdout()).and_then(|out| Ok((out, output::labelled(host, io::stderr())?)));
            let (out, error) = pipes.map_err(Error::system("open a pipe"))?;
            streams = [Stdio::null(), out.0, error.0];
            copiers.extend([out.1, error.1]);
        }
        // The state is read when the program ends, as a crashed host may be up again soon after.
        let (table, is_on_each) = (server.table.clone(), job.is_on_each);
        let on_end = move |status| {
            let is_excused = is_on_each && table.state(host) == HostState::Crashed;
            let _ = ended.send(Event::Ended(host, if is_excused { ExitStatus::default() } else { status }));
        };
        if !(job.is_on_each && server.table.state(host) != HostState::Up) {
            pids.push(server.start_program(launch, (Session::OfCluster, streams), on_end)?);
        }
    }

    let (mut left, mut failures) = (pids.len(), Vec::new());
    while let Some(event) = (left != 0).then(|| queue.recv().ok()).flatten() {
        match event {
            Event::Ended(host, status) => {
                left -= 1;
                failures.extend((!status.success()).then_some((Some(host), status)));
            }
            Event::Overdue(signal) => {
                left = 0;
                failures.push((None, ExitStatus::from_raw(signal)));
            }
            Event::Signal(Caught { signal, sender }) => {
                // What the terminal sends has reached them already.
                pids.iter()
                    .filter(|_| sender.is_some())
                    .for_each(|&pid| server.programs.signal(pid, Session::OfCluster, signal));
                // In a shell, the keys are for the line that is being typed.
                if ENDING.contains(&signal) && (sender.is_some() || !job.command.is_empty() || signal == libc::SIGHUP) {
                    let overdue = events.clone();
                    spawn(move || {
                        std::thread::sleep(GRACE);
                        let _ = overdue.send(Event::Overdue(signal));
                    })?;
                }
            }
        }
    }
    // From the first process of a PID namespace, this reaches that namespace's others and nothing else.
    if rustix::process::getpid().is_init() {
        supervisor::kill(-1, libc::SIGKILL);
    }
    copiers.into_iter().for_each(|copier| _ = copier.join());
    if let Some((Some(host), status)) = failures.first().filter(|_| job.is_on_each && !job.is_quiet) {
        say(format_args!("{host} was the first to fail, with {status}"));
    }
    Ok(failures.first().map(|&(_, status)| status).unwrap_or_default())
}
