//! Runs each side of a test in a process of its own, as requests between processes take paths that those within one never do.
//!
//! The test's own process plays the first side. For each other side it starts this program again on the same test, and that
//! process passes over every call of the harness but the one that started it.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command, Stdio};
use std::{env, thread};

use softfabric::{Access, Connection, Device, Exposed, Listener, Options, Remote, Result, Setup};

use crate::TIMEOUT;

/// Holds the number of the call, the number of the side and the name of the fabric.
const PART: &str = "API_TEST_PART";

/// One process of a test, with a socket to each that it talks to. The first side talks to all, and the others only to it.
pub struct Side {
    pub fabric: String,
    others: Vec<UnixStream>,
}

impl Side {
    pub fn tell(&self, bytes: &[u8]) {
        for mut other in &self.others {
            other.write_all(&[&[u8::try_from(bytes.len()).unwrap()], bytes].concat()).expect("the other side listens");
        }
    }

    /// Waits for each other side to tell something, and joins what they told.
    pub fn hear(&self) -> Vec<u8> {
        let hear_one = |mut other: &UnixStream| {
            let mut length = [0];
            other.set_read_timeout(Some(TIMEOUT))?;
            other.read_exact(&mut length)?;
            let mut bytes = vec![0; length[0].into()];
            other.read_exact(&mut bytes).map(|()| bytes)
        };
        self.others.iter().flat_map(|other| hear_one(other).expect("the other side gets this far")).collect()
    }

    /// Returns once the other side has come to its own call.
    pub fn meet(&self) {
        self.tell(&[]);
        assert!(self.hear().is_empty(), "the sides are out of step");
    }

    /// The other side learns where from [`Self::address`].
    pub fn listen(&self, device: &Device) -> Result<Listener> {
        let listener = device.listen(([127, 0, 0, 1], 0))?;
        self.tell(listener.address().to_string().as_bytes());
        Ok(listener)
    }

    pub fn address(&self) -> SocketAddr {
        String::from_utf8(self.hear()).unwrap().parse().unwrap()
    }

    pub fn connect(&self, device: &Device, setup: Setup) -> Result<Connection> {
        let connection = device.connect(self.address(), setup)?;
        self.tell(&[]);
        Ok(connection)
    }

    /// Returns once the other side's [`Self::connect`] has.
    pub fn accept(&self, device: &Device, setup: Setup) -> Result<Connection> {
        let listener = self.listen(device)?;
        let connection = listener.next_request()?.accept(setup)?;
        self.hear();
        Ok(connection)
    }

    /// The other side learns where from [`Self::remote`].
    pub fn expose(&self, device: &Device, length: usize, access: Access) -> Result<Exposed> {
        let memory = device.expose(length, access)?;
        self.tell(&memory.remote().to_bytes());
        Ok(memory)
    }

    pub fn remote(&self) -> Remote {
        Remote::from_bytes(&self.hear()).unwrap()
    }
}

/// A process that does not outlive a test that has failed.
struct Started(Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub type Part<'a> = &'a dyn Fn(&Side) -> Result<()>;

/// Runs each part in its own process. No process ends before every part has.
pub fn in_processes(parts: &[Part<'_>]) {
    thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });
    let call = CALLS.replace(CALLS.get() + 1);
    let play = |number: usize, side: Side| {
        parts[number](&side).unwrap_or_else(|error| panic!("side {number} of call {call} failed: {error:?}"));
        side.meet();
    };
    if let Ok(part) = env::var(PART) {
        let [its_call, number, fabric] = part.split(' ').collect::<Vec<_>>().try_into().unwrap();
        if its_call == call.to_string() {
            let first = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
            play(number.parse().unwrap(), Side { fabric: fabric.to_owned(), others: vec![first] });
            process::exit(0);
        }
        return;
    }
    let fabric = format!("api-{}-{:016x}", process::id(), fastrand::u64(..));
    let start = |number| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut again = Command::new(env::current_exe().unwrap());
        // The test runner names each thread after its test.
        again.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
        again.env(PART, format!("{call} {number} {fabric}")).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        (ours, Started(again.spawn().unwrap()))
    };
    let (others, started): (_, Vec<_>) = (1..parts.len()).map(start).unzip();
    play(0, Side { fabric, others });
    for mut other in started {
        let status = other.0.wait().unwrap();
        assert!(status.success(), "another side ended with {status}");
    }
}

/// Opens a device on the fabric of the test, and keeps it until every side has done its part.
pub fn with_device(side: &Side, options: &Options, part: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
    let device = options.clone().fabric(&side.fabric).open()?;
    part(&device).map(|()| side.meet())
}

/// Runs two sides, each with a device.
pub fn across(
    options: Options,
    client: impl Fn(&Side, &Device) -> Result<()>,
    server: impl Fn(&Side, &Device) -> Result<()>,
) {
    let client: Part<'_> = &|side| with_device(side, &options, |device| client(side, device));
    in_processes(&[client, &|side| with_device(side, &options, |device| server(side, device))]);
}

/// Runs two sides, each with its end of a connection that lasts until both have done their parts.
pub fn connected(
    options: Options,
    setup: fn() -> Setup,
    client: impl Fn(&Side, &Device, &mut Connection) -> Result<()>,
    server: impl Fn(&Side, &Device, &mut Connection) -> Result<()>,
) {
    across(
        options,
        |side, device| {
            let mut connection = side.connect(device, setup())?;
            client(side, device, &mut connection).map(|()| side.meet())
        },
        |side, device| {
            let mut connection = side.accept(device, setup())?;
            server(side, device, &mut connection).map(|()| side.meet())
        },
    );
}

/// The part of a server that only keeps `length` bytes exposed until the client calls [`Side::meet`].
pub fn exposing(length: usize, access: Access) -> impl Fn(&Side, &Device, &mut Connection) -> Result<()> {
    move |side, device, _| side.expose(device, length, access).map(|_kept| side.meet())
}
