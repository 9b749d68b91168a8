//! Reads and writes of a peer's memory.

use arrayvec::ArrayVec;
use libc::iovec;
use provider::limits::MAX_PIECES;
use provider::{Buffers, Endpoint, RemoteRange, TransmitArgs};

use super::endpoint::endpoint_of;
use super::messages::{Ignored, flagged, injected, list, one, plain};
use super::*;

table! {
    CALLS: fi_ops_rma {
        read: fi_read,
        readv: fi_readv,
        readmsg: fi_readmsg,
        write: fi_write,
        writev: fi_writev,
        writemsg: fi_writemsg,
        inject: fi_inject_write,
        writedata: fi_writedata,
        injectdata: fi_inject_writedata,
    }
}

pub fn calls() -> &'static fi_ops_rma {
    CALLS
}

type Access = fn(&Endpoint, TransmitArgs, &Buffers, &[RemoteRange]) -> provider::Result<()>;

pub unsafe fn ranges<T>(
    list: *const T,
    count: usize,
    place: impl Fn(&T) -> RemoteRange,
) -> Result<ArrayVec<RemoteRange, MAX_PIECES>, Error> {
    engine::Error::at_most("rma_iov_count", count as u64, MAX_PIECES as u64, "rma_iov_limit")?;
    Ok(input_list(list, count, "rma_iov")?.iter().map(place).collect())
}

unsafe fn to_one_range(
    access: Access,
    ep: *mut fid_ep,
    transfer: TransmitArgs,
    local: Buffers,
    (address, key): (u64, u64),
) -> Result<isize, Error> {
    access(endpoint_of(ep)?, transfer, &local, &[RemoteRange { address, length: local.bytes(), key }])?;
    Ok(0)
}

unsafe fn by_message(access: Access, ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> Result<isize, Error> {
    let fi_msg_rma { msg_iov, iov_count, addr, rma_iov, rma_iov_count, context, data, .. } = *input(message, "msg")?;
    let remote =
        ranges(rma_iov, rma_iov_count, |piece| RemoteRange { address: piece.addr, length: piece.len, key: piece.key })?;
    access(endpoint_of(ep)?, flagged(addr, data, context, flags), &list(msg_iov, iov_count)?, &remote)?;
    Ok(0)
}

operations! {
    data_path;
    fn fi_read(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, peer: u64, address: u64, key: u64, context: usize) -> Count {
        to_one_range(Endpoint::read, ep, plain(peer, None, context), one(buffer, length)?, (address, key))
    }

    fn fi_readv(ep: *mut fid_ep, iov: *const iovec, _desc: Ignored, count: usize, peer: u64, address: u64, key: u64, context: usize) -> Count {
        to_one_range(Endpoint::read, ep, plain(peer, None, context), list(iov, count)?, (address, key))
    }

    fn fi_readmsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> Count {
        by_message(Endpoint::read, ep, message, flags)
    }

    fn fi_write(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, peer: u64, address: u64, key: u64, context: usize) -> Count {
        to_one_range(Endpoint::write, ep, plain(peer, None, context), one(buffer, length)?, (address, key))
    }

    fn fi_writev(ep: *mut fid_ep, iov: *const iovec, _desc: Ignored, count: usize, peer: u64, address: u64, key: u64, context: usize) -> Count {
        to_one_range(Endpoint::write, ep, plain(peer, None, context), list(iov, count)?, (address, key))
    }

    fn fi_writemsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> Count {
        by_message(Endpoint::write, ep, message, flags)
    }

    fn fi_inject_write(ep: *mut fid_ep, buffer: usize, length: usize, peer: u64, address: u64, key: u64) -> Count {
        to_one_range(Endpoint::write, ep, injected(peer, None), one(buffer, length)?, (address, key))
    }

    fn fi_writedata(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, data: u64, peer: u64, address: u64, key: u64, context: usize) -> Count {
        to_one_range(Endpoint::write, ep, plain(peer, Some(data), context), one(buffer, length)?, (address, key))
    }

    fn fi_inject_writedata(ep: *mut fid_ep, buffer: usize, length: usize, data: u64, peer: u64, address: u64, key: u64) -> Count {
        to_one_range(Endpoint::write, ep, injected(peer, Some(data)), one(buffer, length)?, (address, key))
    }
}
