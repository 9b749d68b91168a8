//! Names of fabrics, and numbers of the processes on them.
//!
//! A process owns its number by binding an abstract socket name, so the kernel keeps track of the numbers in use. A new
//! agent therefore cannot hand out the number of a running process, and a number is freed only when its owner's last
//! thread is gone. Abstract names belong to one network namespace, so on a cluster's subnet it locks a file instead.

use std::fmt;
use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use shm::{MAX_PROCESSES, ProcessId};
use verbs::Host;

use crate::cluster;

/// Changes whenever the messages or the layout of shared memory do, which keeps such releases apart.
const PROTOCOL_VERSION: u32 = 12;

const REMOVAL: &str = "gone";

/// A set of programs that see each other.
#[derive(Clone, Debug, Eq)]
pub struct Fabric {
    name: String,
    /// Whose fabric of that name it is. `None` is whoever the process is at the moment.
    user: Option<u32>,
    /// Present if it is a subnet that all hosts of a cluster share.
    host: Option<Host>,
}

/// A process that has changed its user goes on using the device that it has open.
impl PartialEq for Fabric {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, self.host) == (&other.name, other.host)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no fabric name: use 1 to 48 letters, digits, dots, dashes and underscores")]
pub struct BadFabricName(String);

impl FromStr for Fabric {
    type Err = BadFabricName;

    fn from_str(name: &str) -> Result<Self, BadFabricName> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if (1..=48).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(Self { name: name.to_owned(), user: None, host: None })
        } else {
            Err(BadFabricName(name.to_owned()))
        }
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self { name: "default".to_owned(), user: None, host: None }
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl Fabric {
    /// The present user's fabric of this name, which stays the same across `setuid`.
    pub fn of_present_user(&self) -> Self {
        Self { user: Some(rustix::process::geteuid().as_raw()), ..self.clone() }
    }

    /// The cluster's subnet as this host sees it, if the cluster has one.
    pub fn on_subnet_from(self, host: Host) -> Self {
        Self { host: cluster::path(cluster::SUBNET).exists().then_some(host), ..self }
    }

    pub fn spans_hosts(&self) -> bool {
        self.host.is_some()
    }

    /// Which of its agent's hosts this is.
    pub(crate) fn host(&self) -> Host {
        self.host.unwrap_or_default()
    }

    pub(crate) fn agent_address(&self) -> io::Result<SocketAddrUnix> {
        if self.spans_hosts() {
            Ok(SocketAddrUnix::new(cluster::path(cluster::SUBNET))?)
        } else {
            self.address("agent")
        }
    }

    pub fn user(&self) -> u32 {
        self.user.unwrap_or_else(|| rustix::process::geteuid().as_raw())
    }

    /// The abstract name of something of this fabric's.
    pub fn address(&self, of: impl fmt::Display) -> io::Result<SocketAddrUnix> {
        let name = format!("softfabric/{}/{self}/v{PROTOCOL_VERSION}/{of}", self.user());
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    /// Takes a free number, at random so that a stale queue-pair number is unlikely to reach a newcomer.
    /// It is ours while the socket stays open. `None` if the fabric is full.
    pub(crate) fn claim_number(&self) -> io::Result<Option<(ProcessId, OwnedFd)>> {
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let random = u32::from_ne_bytes(random);
        let usable = MAX_PROCESSES as u32 - 2;
        for number in (0..usable).map(|step| (random % usable + step) % usable + 1) {
            if let Some(holder) = self.hold(number)? {
                return Ok(Some((ProcessId::new(number, random), holder)));
            }
        }
        Ok(None)
    }

    /// `None` if another holds the number.
    fn hold(&self, number: u32) -> io::Result<Option<OwnedFd>> {
        if self.spans_hosts() {
            let file = lock_file(number as usize)?;
            return match file.try_lock() {
                Err(TryLockError::WouldBlock) => Ok(None),
                locked => Ok(locked.map(|()| Some(file.into()))?),
            };
        }
        let socket = datagram_socket()?;
        match rustix::net::bind(&socket, &self.address(number)?) {
            Err(Errno::ADDRINUSE) => Ok(None),
            bound => Ok(bound.map(|()| Some(socket))?),
        }
    }

    /// Whether no process holds this number. If the check fails, the number counts as held.
    pub fn is_number_free(&self, number: usize) -> bool {
        if self.spans_hosts() {
            lock_file(number).is_ok_and(|file| file.try_lock_shared().is_ok())
        } else {
            self.is_free(number)
        }
    }

    /// The agent holds this name while a fault has removed a device, so that listing the devices need not wait for it.
    pub(crate) fn mark_removal(&self) -> io::Result<OwnedFd> {
        let holder = datagram_socket()?;
        rustix::net::bind(&holder, &self.address(REMOVAL)?)?;
        Ok(holder)
    }

    pub fn may_have_removal(&self) -> bool {
        self.spans_hosts() || !self.is_free(REMOVAL)
    }

    fn is_free(&self, name: impl fmt::Display + Sync) -> bool {
        let probe = || io::Result::Ok(rustix::net::connect(datagram_socket()?, &self.address(&name)?));
        matches!(probe().or_else(|_| sys::with_own_descriptors(None, probe)?), Ok(Err(Errno::CONNREFUSED)))
    }
}

fn lock_file(number: usize) -> io::Result<File> {
    let file = File::options().append(true).create(true).open(cluster::path(format!("process{number}")))?;
    Ok(sys::above_standard_streams(file.into())?.into())
}

fn datagram_socket() -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    Ok(sys::above_standard_streams(socket)?)
}
