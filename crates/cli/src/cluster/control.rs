//! How other commands find a cluster, and what they ask of its first process.
//!
//! That listens on a socket in the cluster's directory. From outside, the path leads through the `/proc` entry of the
//! `cluster` command, which the kernel opens only to its own user. An abstract socket tells which process that is.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use agent::Fabric;
use agent::subnet::Picture;
use engine::Host;
use engine::status::FabricStatus;
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Error;
use crate::fault::Fault;

pub const SOCKET: &str = "control";
/// So many clusters of one user may run on a fabric at once, as a test runner's may on the default one.
const MAX_CLUSTERS: usize = 256;

/// Each has one answer: a result whose error is a sentence.
#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    Inject(Fault),
    Draw(Picture),
    /// Comes with the three standard streams, and is answered with the wait status. Signals to pass on may follow it.
    Start(Launch),
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub host: Host,
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
    pub directory: OsString,
    pub umask: u32,
    pub is_admin: bool,
    /// For what stands for a connection over the network, the host that makes it.
    pub from: Option<Host>,
}

impl Launch {
    /// In this process's directory, and with its variables.
    pub fn like_us(host: Host, command: Vec<OsString>) -> Self {
        let umask = rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
        rustix::process::umask(umask);
        let (variables, directory) =
            (std::env::vars_os().collect(), std::env::current_dir().unwrap_or_default().into());
        Self { host, command, variables, directory, umask: umask.bits(), is_admin: false, from: None }
    }
}

/// One end of a connection, whose messages are lines of JSON. Its first byte carries any descriptors.
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn accept(stream: UnixStream) -> io::Result<(Self, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let rights = |message| if let RecvAncillaryMessage::ScmRights(rights) = message { Some(rights) } else { None };
        Ok((Self(BufReader::new(stream)), control.drain().filter_map(rights).flatten().collect()))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(BufReader::new(self.0.get_ref().try_clone()?)))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_ref().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        if self.0.read_line(&mut line)? == 0 {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(serde_json::from_str(&line)?)
        }
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        match self.receive::<Result<T, String>>() {
            Ok(answer) => answer.map_err(Error::Remote),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(Error::System("read the cluster's answer", error))
            }
            Err(_) => Err(Error::Remote("the cluster has ended".into())),
        }
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

/// Takes the first free name of the fabric's clusters. Whoever connects to it waits until the hosts are up, and is hung up on.
pub fn announce(fabric: &Fabric) -> io::Result<UnixListener> {
    let socket = new_socket()?;
    for slot in 0..MAX_CLUSTERS {
        match rustix::net::bind(&socket, &fabric.address(format_args!("cluster{slot}"))?) {
            Err(Errno::ADDRINUSE) => {}
            bound => {
                return Ok(bound
                    .and_then(|()| rustix::net::listen(&socket, libc::SOMAXCONN))
                    .map(|()| socket.into())?);
            }
        }
    }
    Err(io::Error::other(format!("it has its limit of {MAX_CLUSTERS} clusters: use another --fabric")))
}

/// A running cluster.
pub struct Cluster {
    /// Its root directory, as we see it.
    root: PathBuf,
}

impl Cluster {
    pub fn find(fabric: &Fabric) -> Result<Option<Self>, Error> {
        let around = Self { root: "/".into() };
        if std::env::var("SOFTFABRIC_CLUSTER") == Ok(fabric.to_string()) && around.socket().exists() {
            return Ok(Some(around));
        }
        let call = |slot| {
            let socket = new_socket().ok()?;
            rustix::net::connect(&socket, &fabric.address(format_args!("cluster{slot}")).ok()?).ok()?;
            let owner =
                sys::peer_credentials(socket.as_fd()).ok().filter(|it| it.uid == fabric.user() && it.pid != 0)?;
            Some((socket, owner.pid))
        };
        match &Vec::from_iter((0..MAX_CLUSTERS).filter_map(call))[..] {
            [] => Ok(None),
            [(socket, pid)] => {
                let _ = rustix::io::read(socket, &mut [0]);
                Ok(Some(Self { root: format!("/proc/{pid}/root").into() }))
            }
            _ => Err(Error::Ambiguous(fabric.clone())),
        }
    }

    pub fn is_around_us(&self) -> bool {
        self.root == Path::new("/")
    }

    fn socket(&self) -> PathBuf {
        self.root.join(agent::cluster::DIRECTORY.trim_start_matches('/')).join(SOCKET)
    }

    pub(super) fn ask(&self, request: &Request, descriptors: &[BorrowedFd<'_>]) -> Result<Channel, Error> {
        let ask = || {
            let (stream, mut space) =
                (UnixStream::connect(self.socket())?, [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
            rustix::net::sendmsg(&stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
            let channel = Channel(BufReader::new(stream));
            channel.send(request).map(|()| channel)
        };
        ask().map_err(|error| Error::System("reach the cluster", error))
    }

    pub fn status(&self) -> Result<FabricStatus, Error> {
        self.ask(&Request::Status, &[])?.answer()
    }

    pub fn draw(&self, picture: Picture) -> Result<String, Error> {
        self.ask(&Request::Draw(picture), &[])?.answer()
    }

    pub fn inject(&self, fault: &Fault) -> Result<String, Error> {
        self.ask(&Request::Inject(fault.clone()), &[])?.answer()
    }
}
