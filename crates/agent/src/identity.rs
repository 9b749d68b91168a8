//! Names of fabrics, and numbers of the processes on them.
//!
//! A process owns its number by binding an abstract socket name, so the kernel keeps track of the numbers in use. A new
//! agent therefore cannot hand out the number of a running process, and a number is freed only when its owner's last
//! thread is gone.

use std::fmt;
use std::io;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use shm::{MAX_PROCESSES, ProcessId};

/// Changes whenever the messages or the layout of shared memory do, which keeps such releases apart.
const PROTOCOL_VERSION: u32 = 9;

const REMOVAL: &str = "gone";

/// A set of programs that see each other.
#[derive(Clone, Debug, Eq)]
pub struct Fabric {
    name: String,
    /// Whose fabric of that name it is. `None` is whoever the process is at the moment.
    user: Option<u32>,
}

/// A process that has changed its user goes on using the device that it has open.
impl PartialEq for Fabric {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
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
            Ok(Self { name: name.to_owned(), user: None })
        } else {
            Err(BadFabricName(name.to_owned()))
        }
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self { name: "default".to_owned(), user: None }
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
        Self { name: self.name.clone(), user: Some(rustix::process::geteuid().as_raw()) }
    }

    pub(crate) fn user(&self) -> u32 {
        self.user.unwrap_or_else(|| rustix::process::geteuid().as_raw())
    }

    pub(crate) fn address(&self, of: impl fmt::Display) -> io::Result<SocketAddrUnix> {
        let name = format!("softfabric/{}/{self}/v{PROTOCOL_VERSION}/{of}", self.user());
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    /// Takes a free number, at random so that a stale queue-pair number is unlikely to reach a newcomer.
    /// It is ours while the socket stays open. `None` if the fabric is full.
    pub(crate) fn claim_number(&self) -> io::Result<Option<(ProcessId, OwnedFd)>> {
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let random = u32::from_ne_bytes(random);
        let (holder, usable) = (datagram_socket()?, MAX_PROCESSES as u32 - 2);
        for number in (0..usable).map(|step| (random % usable + step) % usable + 1) {
            match rustix::net::bind(&holder, &self.address(number)?) {
                Ok(()) => return Ok(Some((ProcessId::new(number, random), holder))),
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// Whether no process holds this number. If the check fails, the number counts as held.
    pub fn is_number_free(&self, number: usize) -> bool {
        self.is_free(number)
    }

    /// The agent holds this name while a fault has removed a device, so that listing the devices need not wait for it.
    pub(crate) fn mark_removal(&self) -> io::Result<OwnedFd> {
        let holder = datagram_socket()?;
        rustix::net::bind(&holder, &self.address(REMOVAL)?)?;
        Ok(holder)
    }

    pub fn may_have_removal(&self) -> bool {
        !self.is_free(REMOVAL)
    }

    fn is_free(&self, name: impl fmt::Display + Sync) -> bool {
        let probe = || io::Result::Ok(rustix::net::connect(datagram_socket()?, &self.address(&name)?));
        matches!(probe().or_else(|_| sys::with_own_descriptors(None, probe)?), Ok(Err(Errno::CONNREFUSED)))
    }
}

fn datagram_socket() -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    Ok(sys::above_standard_streams(socket)?)
}
