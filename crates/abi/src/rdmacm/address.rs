//! The addresses of ids, which beside IP's may be `struct sockaddr_ib`.

use std::net::{IpAddr, SocketAddr};

use ctypes::*;
use engine::cm::IbAddress;
use engine::limits::PKEY;
use libc::{sockaddr, sockaddr_storage};
use wire::Gid;

use super::sockaddr as ip;
use crate::failure::Error;

#[derive(Clone, Copy)]
pub(super) enum Address {
    Ip(SocketAddr),
    Ib(IbAddress),
}

impl Address {
    /// `None` for NULL, and for a structure that the program left zeroed.
    pub unsafe fn read_optional(address: *const sockaddr) -> Result<Option<Self>, Error> {
        match ip::read_optional(address) {
            Err(Error::Family(_)) => Self::read(address, "addr").map(Some),
            other => Ok(other?.map(Self::Ip)),
        }
    }

    pub unsafe fn read(address: *const sockaddr, name: &'static str) -> Result<Self, Error> {
        match ip::read(address, name) {
            Err(Error::Family(libc::AF_IB)) => {}
            // librdmacm answers with EINVAL, where a socket has EAFNOSUPPORT.
            Err(Error::Family(other)) => {
                return Err(engine::Error::invalid("sa_family", other as u32, "AF_INET, AF_INET6 or AF_IB").into());
            }
            other => return other.map(Self::Ip),
        }
        // SAFETY: by the crate's pointer rules it is as long as its family says. Any bytes are a GID.
        let (given, gid) = unsafe {
            let given = address.cast::<sockaddr_ib>().read_unaligned();
            (given, Gid(given.sib_addr.ib_u.raw))
        };
        // The top bit only says whether the membership is full. Programs that have no wish leave the key zero.
        let pkey = u16::from_be(given.sib_pkey);
        if pkey != 0 && pkey | 0x8000 != PKEY {
            return Err(engine::Error::invalid(
                "sib_pkey",
                pkey,
                "0 or 0xffff, which both stand for the port's first key",
            )
            .into());
        }
        let (service_id, mask) = (u64::from_be(given.sib_sid), u64::from_be(given.sib_sid_mask));
        Ok(Self::Ib(IbAddress { gid, service_id, mask }))
    }

    pub fn ip(self) -> IpAddr {
        match self {
            Self::Ip(address) => address.ip(),
            Self::Ib(address) => address.gid.ip(),
        }
    }

    pub fn port(self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => address.port(),
        }
    }

    /// The address, and how many of the bytes it takes.
    pub fn stored(address: Option<Self>) -> (sockaddr_storage, libc::socklen_t) {
        let address = match address {
            None => return ip::stored(None),
            Some(Self::Ip(address)) => return ip::stored(Some(address)),
            Some(Self::Ib(address)) => address,
        };
        let shown = sockaddr_ib {
            sib_family: libc::AF_IB as _,
            sib_pkey: PKEY.to_be(),
            sib_addr: ib_addr { ib_u: ibv_gid { raw: address.gid.0 } },
            sib_sid: address.service_id.to_be(),
            sib_sid_mask: address.mask.to_be(),
            ..Default::default()
        };
        let mut storage = ip::stored(None).0;
        // SAFETY: the storage is large enough and aligned for any family.
        unsafe { (&raw mut storage).cast::<sockaddr_ib>().write(shown) };
        (storage, size_of::<sockaddr_ib>() as _)
    }
}
