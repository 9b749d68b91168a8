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
use serde::{Deserialize, Serialize};

/// Changes whenever the messages or the layout of shared memory do, which keeps such releases apart.
const PROTOCOL_VERSION: u32 = 5;

const NUMBER_BITS: u32 = 10;
/// One more than the highest process number. The first and last stay unused: their queue-pair numbers are special.
pub const MAX_PROCESSES: usize = 1 << NUMBER_BITS;

/// A queue-pair number is a process number followed by this many bits.
pub const QP_SLOT_BITS: u32 = 24 - NUMBER_BITS;

/// A set of programs that see each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fabric(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no fabric name: use 1 to 48 letters, digits, dots, dashes and underscores")]
pub struct BadFabricName(String);

impl FromStr for Fabric {
    type Err = BadFabricName;

    fn from_str(name: &str) -> Result<Self, BadFabricName> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if (1..=48).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(Self(name.to_owned()))
        } else {
            Err(BadFabricName(name.to_owned()))
        }
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self("default".to_owned())
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Fabric {
    pub(crate) fn address(&self, of: impl fmt::Display) -> io::Result<SocketAddrUnix> {
        let name = format!("softfabric/{}/{self}/v{PROTOCOL_VERSION}/{of}", rustix::process::geteuid().as_raw());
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
                Ok(()) => return Ok(Some((ProcessId((random << NUMBER_BITS | number) & ProcessId::MASK), holder))),
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// Whether no process holds this number. If the check fails, the number counts as held.
    pub fn is_number_free(&self, number: usize) -> bool {
        let probe = || io::Result::Ok(rustix::net::connect(datagram_socket()?, &self.address(number)?));
        matches!(probe(), Ok(Err(Errno::CONNREFUSED)))
    }
}

fn datagram_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// A process's number on its fabric, with a random tag that tells it from others that had the number. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId(u32);

impl ProcessId {
    pub const BITS: u32 = 22;
    const MASK: u32 = (1 << Self::BITS) - 1;

    #[inline]
    pub fn from_bits(bits: u32) -> Self {
        Self(bits & Self::MASK)
    }

    #[inline]
    pub fn bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub fn number(self) -> usize {
        self.0 as usize % MAX_PROCESSES
    }
}
