//! Runs programs as an ordinary user on a fabric of their own.

mod compile;
mod hosts;
mod link;
mod mpi;
mod process;
mod subnet;

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

pub use compile::{Recipe, compile};
pub use hosts::{Hosts, Side, children_of};
pub use link::Link;
pub use process::{Finished, Process};
pub use subnet::Subnet;

const TIMEOUT: Duration = Duration::from_secs(90);
const NOBODY: u32 = 65534;

/// Returns whether `condition` came true in time.
#[must_use]
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(2));
    }
    true
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Fails with the name of the Debian package if `program` is not installed.
pub fn require(program: &str, package: &str) {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).chain(["/usr/sbin".into()]).any(|place| place.join(program).exists());
    assert!(found, "this test needs {program}: apt install {package}");
}

/// A fresh fabric, and a home directory with a copy of the binary: the test user may be unable to read the checkout.
pub struct Fabric {
    home: tempfile::TempDir,
    hosts: Option<Hosts>,
    variables: Vec<(&'static str, &'static str)>,
}

impl Fabric {
    pub fn new() -> Self {
        let home = tempfile::Builder::new().prefix("softfabric-test-").tempdir_in("/tmp").unwrap();
        if is_root() {
            std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let fabric = Self { home, hosts: None, variables: Vec::new() };
        fabric.install(Path::new(env!("CARGO_BIN_EXE_softfabric")));
        fabric
    }

    /// Servers then run on one host and clients on another. Only here may programs open the wire.
    pub fn on_two_hosts() -> Self {
        let mut fabric = Self::new();
        fabric.hosts = Some(Hosts::new());
        fabric
    }

    /// Every program then sees this kind of device.
    pub fn with_link(self, link: &'static str) -> Self {
        self.with_variable("SOFTFABRIC_LINK", link)
    }

    pub fn with_variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    pub fn hosts(&self) -> &Hosts {
        self.hosts.as_ref().expect("a fabric on two hosts")
    }

    pub fn server_address(&self) -> &'static str {
        if self.hosts.is_some() { Side::Server.ipv4() } else { "127.0.0.1" }
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn name(&self) -> &str {
        self.home().file_name().unwrap().to_str().unwrap()
    }

    pub fn binary(&self) -> PathBuf {
        self.home().join("softfabric")
    }

    /// Copies a program into the home directory.
    pub fn install(&self, program: &Path) -> String {
        // A file that this process held open for writing could leak into another test's fork, and be "busy" at exec.
        assert!(Command::new("install").arg(program).arg(self.home()).status().unwrap().success());
        self.home().join(program.file_name().unwrap()).to_str().unwrap().to_owned()
    }

    /// Gives a command this fabric's directory and environment.
    pub fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(self.home()).env_clear().env("HOME", self.home());
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("SOFTFABRIC_FABRIC", self.name());
        command.envs(self.variables.iter().copied());
        command.envs(self.hosts.is_none().then_some(("SOFTFABRIC_LOCAL_ONLY", "1")))
    }

    /// A command of the test user, outside `softfabric run`.
    pub fn plain_on(&self, side: Side, program: impl AsRef<Path>) -> Command {
        let on_a_host = self.hosts.as_ref().map(|hosts| hosts.command(side, Some(NOBODY), &program));
        let mut command = on_a_host.unwrap_or_else(|| Command::new(program.as_ref()));
        if is_root() && self.hosts.is_none() {
            command.uid(NOBODY).gid(NOBODY);
        }
        self.prepare(&mut command);
        command
    }

    pub fn plain(&self, program: impl AsRef<Path>) -> Command {
        self.plain_on(Side::Server, program)
    }

    /// `softfabric run FLAGS -- WORDS`.
    pub fn command_on(&self, side: Side, flags: &[&str], words: &[&str]) -> Command {
        let mut command = self.plain_on(side, self.binary());
        command.arg("run").args(flags).arg("--").args(words);
        command
    }

    /// `softfabric cluster FLAGS -- WORDS`.
    pub fn cluster(&self, flags: &str, words: &[&str]) -> Command {
        let mut command = self.plain(self.binary());
        command.arg("cluster").args(flags.split_whitespace()).arg("--").args(words);
        command
    }

    pub fn command(&self, flags: &[&str], words: &[&str]) -> Command {
        self.command_on(Side::Server, flags, words)
    }

    pub fn start_on(&self, side: Side, flags: &[&str], words: &[&str]) -> Process {
        Process::start(&mut self.command_on(side, flags, words))
    }

    pub fn start(&self, words: &[&str]) -> Process {
        self.start_on(Side::Server, &[], words)
    }

    /// Runs `line` as a server and, with the server's address added, as its client. Both must succeed quietly.
    pub fn server_and_client(&self, line: &str) -> [Finished; 2] {
        self.server_and_client_by(["-p", "-p"], line)
    }

    /// For a program whose server and client take their port by these options.
    pub fn server_and_client_by(&self, port_options: [&str; 2], line: &str) -> [Finished; 2] {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let port_text = port.to_string();
        let [server_words, mut words] =
            port_options.map(|option| line.split_whitespace().chain([option, &port_text]).collect::<Vec<_>>());
        let server = self.start(&server_words);
        assert!(eventually(|| is_listening(&server, port) || server.has_ended()), "nothing listens: {server}");
        assert!(!server.has_ended(), "the server ended early: {server}");
        words.push(self.server_address());
        let client = self.start_on(Side::Client, &[], &words);

        // When one side fails, the other may wait for ever.
        let sides = [server, client];
        let settled = eventually(|| sides.iter().all(Process::has_ended) || sides.iter().any(Process::has_failed));
        assert!(settled && !sides.iter().any(Process::has_failed), "server: {}\nclient: {}", sides[0], sides[1]);
        let is_traced = self.variables.iter().any(|&(name, _)| name == "SOFTFABRIC_TRACE");
        sides.map(if is_traced { Process::succeed } else { Process::succeed_quietly })
    }

    /// Waits until no process, socket or shared-memory file of this fabric is left.
    pub fn assert_nothing_stays_behind(&self) {
        let leftovers = || {
            let entries = |directory| fs::read_dir(directory).unwrap().flatten().map(|entry| entry.path());
            let ours =
                |process: &PathBuf| fs::read_link(process.join("exe")).is_ok_and(|exe| exe.starts_with(self.home()));
            let sockets = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
            let files = entries("/dev/shm").map(|path| path.display().to_string());
            let named = sockets.lines().map(str::to_owned).chain(files).filter(|text| text.contains(self.name()));
            named.chain(entries("/proc").filter(ours).map(|path| path.display().to_string())).collect::<Vec<_>>()
        };
        assert!(eventually(|| leftovers().is_empty()), "left behind: {:?}", leftovers());
    }
}

/// Reads the kernel's table, because these servers would take a probing connection for their client.
pub fn is_listening(server: &Process, port: u16) -> bool {
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/{}/net/{table}", server.id())).unwrap_or_default())
        .concat();
    tables
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .any(|columns| matches!(columns[..], [_, local, _, "0A", ..] if local.ends_with(&format!(":{port:04X}"))))
}
