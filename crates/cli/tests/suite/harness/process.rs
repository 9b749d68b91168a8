//! A child process whose output is kept, and that ends with its test.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid};

use super::eventually;

pub struct Process {
    child: Child,
    line: String,
    output: tempfile::TempDir,
    reaped: bool,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::tempdir().unwrap();
        let stream = |name| File::create(output.path().join(name)).unwrap();
        command.stdin(Stdio::null()).stdout(stream("stdout")).stderr(stream("stderr")).process_group(0);
        let line = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {line}: {error}"));
        Self { child, line, output, reaped: false }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn has_ended(&self) -> bool {
        self.peek().is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.peek().is_some_and(|status| status.exit_status() != Some(0))
    }

    pub fn finish(mut self) -> Finished {
        assert!(eventually(|| self.has_ended()), "timed out: {self}");
        Finished { status: self.reap(), stdout: self.stdout(), stderr: self.read("stderr") }
    }

    pub fn succeed(self) -> Finished {
        assert!(eventually(|| self.has_ended()) && !self.has_failed(), "{self}");
        self.finish()
    }

    /// For a real client on its happy path.
    pub fn succeed_quietly(self) -> Finished {
        assert!(eventually(|| self.has_ended()), "timed out: {self}");
        self.assert_quiet();
        self.succeed()
    }

    /// A correct program gets no line from us. Its own lines on stderr are its business.
    pub fn assert_quiet(&self) {
        assert!(!self.read("stderr").contains("softfabric: "), "a correct program was told off: {self}");
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(stream)).unwrap()).into_owned()
    }

    /// Leaves the child unreaped, so that its id, which names its group, cannot pass to a stranger.
    fn peek(&self) -> Option<WaitIdStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap()
    }

    fn reap(&mut self) -> ExitStatus {
        if !std::mem::replace(&mut self.reaped, true) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        self.child.wait().unwrap()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.peek().map(|status| (status.exit_status(), status.terminating_signal())) {
            None => "still runs".to_owned(),
            Some((Some(code), _)) => format!("exited with {code}"),
            Some((None, signal)) => format!("died of signal {}", signal.unwrap_or_default()),
        };
        write!(f, "{} {state}\n-- stdout\n{}-- stderr\n{}", self.line, self.stdout(), self.read("stderr"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.reap();
    }
}
