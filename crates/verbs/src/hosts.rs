//! The hosts of a cluster, their addresses, and the faults that keep two of them apart.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const MAX_HOSTS: usize = 128;

/// A host of a cluster, by its index. Names and addresses count from one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Host(u8);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no host's name: they are host1, host2 and so on, up to host{MAX_HOSTS}")]
pub struct BadHostName(String);

impl Host {
    pub fn at(index: usize) -> Option<Self> {
        (index < MAX_HOSTS).then_some(Self(index as u8))
    }

    pub fn first(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count).map_while(Self::at)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn mac(self, rail: u8) -> [u8; 6] {
        [0x02, b'S', b'F', 77, rail, self.0 + 1]
    }

    /// Its IPv4 address on a rail, its IPv6 address, and the link-local one that the kernel derives from [`Self::mac`].
    pub fn addresses(self, rail: u8) -> [IpAddr; 3] {
        let [a, b, c, d, e, f] = self.mac(rail);
        [
            Ipv4Addr::new(10, 77, rail, f).into(),
            Ipv6Addr::new(0xfd77, 0, 0, rail.into(), 0, 0, 0, f.into()).into(),
            [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into(),
        ]
    }

    /// The host that would have this address.
    pub fn with_address(ip: IpAddr) -> Option<Self> {
        let (ip, bytes) = (ip.to_canonical(), wire::Gid::from(ip).0);
        let host = Self::at(bytes[15].checked_sub(1)?.into())?;
        [bytes[14], bytes[7]].into_iter().any(|rail| host.addresses(rail).contains(&ip)).then_some(host)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("host{}", self.0 + 1))
    }
}

impl FromStr for Host {
    type Err = BadHostName;

    fn from_str(name: &str) -> Result<Self, BadHostName> {
        let index = || name.to_ascii_lowercase().strip_prefix("host")?.parse::<usize>().ok()?.checked_sub(1);
        index().and_then(Self::at).ok_or_else(|| BadHostName(name.into()))
    }
}

/// Why nothing gets from one host to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cut {
    #[error("`fault partition` has cut the way from {0} to {1}")]
    Partition(Host, Host),
    #[error("`fault pause` has paused {0}")]
    Paused(Host),
    #[error("`fault crash` has crashed {0}")]
    Crashed(Host),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_and_address_leads_back_to_its_host() {
        for host in Host::first(usize::MAX) {
            assert_eq!(host.to_string().parse::<Host>().unwrap(), host);
            for address in [0, 1, 63].into_iter().flat_map(|rail| host.addresses(rail)) {
                assert_eq!(Host::with_address(address), Some(host), "{address}");
            }
        }
        assert_eq!(["127.0.0.1", "10.77.0.0", "::1"].map(|ip| Host::with_address(ip.parse().unwrap())), [None; 3]);
    }
}
