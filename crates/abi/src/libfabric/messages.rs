//! Sends and receives, with and without tags, and the arguments that RMA and atomics share with them.
//!
//! No buffer needs to be registered, so descriptors are ignored.

use libc::iovec;
use provider::{Buffer, Buffers, FlagSource, ReceiveArgs, TransmitArgs};

use super::endpoint::endpoint_of;
use super::*;

table! {
    UNTAGGED: fi_ops_msg {
        recv: fi_recv,
        recvv: fi_recvv,
        recvmsg: fi_recvmsg,
        send: fi_send,
        sendv: fi_sendv,
        sendmsg: fi_sendmsg,
        inject: fi_inject,
        senddata: fi_senddata,
        injectdata: fi_injectdata,
    }
    WITH_TAGS: fi_ops_tagged {
        recv: fi_trecv,
        recvv: fi_trecvv,
        recvmsg: fi_trecvmsg,
        send: fi_tsend,
        sendv: fi_tsendv,
        sendmsg: fi_tsendmsg,
        inject: fi_tinject,
        senddata: fi_tsenddata,
        injectdata: fi_tinjectdata,
    }
}

pub fn untagged_calls() -> &'static fi_ops_msg {
    UNTAGGED
}

pub fn tagged_calls() -> &'static fi_ops_tagged {
    WITH_TAGS
}

/// A descriptor, or a list of them.
pub type Ignored = *mut c_void;

/// The pieces must be the arguments of an operation.
#[inline(always)]
pub unsafe fn gather(pieces: impl IntoIterator<Item = (usize, usize)>) -> Result<Buffers, Error> {
    let mut buffers = Buffers::default();
    for (address, length) in pieces {
        // SAFETY: by the manual, the program leaves the range to the operation until that has ended.
        buffers.push(unsafe { Buffer::new(address, length) })?;
    }
    Ok(buffers)
}

#[inline(always)]
pub unsafe fn one(address: usize, length: usize) -> Result<Buffers, Error> {
    gather([(address, length)])
}

#[inline(always)]
pub unsafe fn list(pieces: *const iovec, count: usize) -> Result<Buffers, Error> {
    gather(input_list(pieces, count, "iov")?.iter().map(|piece| (piece.iov_base as usize, piece.iov_len)))
}

#[inline(always)]
unsafe fn one_to_fill(address: usize, length: usize) -> Result<Buffers, Error> {
    if address == 0 && length != 0 { Ok(Buffers::null()) } else { one(address, length) }
}

#[inline(always)]
unsafe fn list_to_fill(pieces: *const iovec, count: usize) -> Result<Buffers, Error> {
    match input_list(pieces, count, "iov")? {
        [only] => one_to_fill(only.iov_base as usize, only.iov_len),
        _ => list(pieces, count),
    }
}

#[inline(always)]
pub fn plain(destination: u64, data: Option<u64>, context: usize) -> TransmitArgs {
    TransmitArgs { destination, context, data, flag_source: FlagSource::Default }
}

#[inline(always)]
pub fn injected(destination: u64, data: Option<u64>) -> TransmitArgs {
    TransmitArgs { destination, context: 0, data, flag_source: FlagSource::Inject }
}

#[inline(always)]
pub fn flagged(destination: u64, data: u64, context: usize, flags: u64) -> TransmitArgs {
    TransmitArgs {
        destination,
        context,
        data: (flags & REMOTE_CQ_DATA != 0).then_some(data),
        flag_source: FlagSource::Flags(flags),
    }
}

/// One copy serves all the forms of the call.
#[inline(never)]
unsafe fn send(ep: *mut fid_ep, transfer: TransmitArgs, tag: Option<u64>, payload: &Buffers) -> Result<isize, Error> {
    endpoint_of(ep)?.send(transfer, tag, payload)?;
    Ok(0)
}

#[inline(always)]
unsafe fn receive(ep: *mut fid_ep, wanted: ReceiveArgs, buffers: Buffers) -> Result<isize, Error> {
    endpoint_of(ep)?.receive(wanted, buffers)?;
    Ok(0)
}

operations! {
    data_path;
    fn fi_recv(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, source: u64, context: usize) -> Count {
        receive(ep, ReceiveArgs { source, tag: None, context, flags: None }, one_to_fill(buffer, length)?)
    }

    fn fi_recvv(ep: *mut fid_ep, iov: *const iovec, _desc: Ignored, count: usize, source: u64, context: usize) -> Count {
        receive(ep, ReceiveArgs { source, tag: None, context, flags: None }, list_to_fill(iov, count)?)
    }

    fn fi_recvmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> Count {
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *input(message, "msg")?;
        receive(ep, ReceiveArgs { source: addr, tag: None, context, flags: Some(flags) }, list_to_fill(msg_iov, iov_count)?)
    }

    fn fi_send(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, to: u64, context: usize) -> Count {
        send(ep, plain(to, None, context), None, &one(buffer, length)?)
    }

    fn fi_sendv(ep: *mut fid_ep, iov: *const iovec, _desc: Ignored, count: usize, to: u64, context: usize) -> Count {
        send(ep, plain(to, None, context), None, &list(iov, count)?)
    }

    fn fi_sendmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> Count {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *input(message, "msg")?;
        send(ep, flagged(addr, data, context, flags), None, &list(msg_iov, iov_count)?)
    }

    fn fi_inject(ep: *mut fid_ep, buffer: usize, length: usize, to: u64) -> Count {
        send(ep, injected(to, None), None, &one(buffer, length)?)
    }

    fn fi_senddata(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, data: u64, to: u64, context: usize) -> Count {
        send(ep, plain(to, Some(data), context), None, &one(buffer, length)?)
    }

    fn fi_injectdata(ep: *mut fid_ep, buffer: usize, length: usize, data: u64, to: u64) -> Count {
        send(ep, injected(to, Some(data)), None, &one(buffer, length)?)
    }

    fn fi_trecv(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, source: u64, tag: u64, ignore: u64, context: usize) -> Count {
        receive(ep, ReceiveArgs { source, tag: Some((tag, ignore)), context, flags: None }, one_to_fill(buffer, length)?)
    }

    fn fi_trecvv(ep: *mut fid_ep, iov: *const iovec, _desc: Ignored, count: usize, source: u64, tag: u64, ignore: u64, context: usize) -> Count {
        receive(ep, ReceiveArgs { source, tag: Some((tag, ignore)), context, flags: None }, list_to_fill(iov, count)?)
    }

    /// A peek or a discard fills no buffer, and programs leave that part of the structure unset.
    fn fi_trecvmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> Count {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, ignore, context, .. } = *input(message, "msg")?;
        let buffers = if flags & (PEEK | DISCARD) == 0 { list_to_fill(msg_iov, iov_count)? } else { Buffers::default() };
        receive(ep, ReceiveArgs { source: addr, tag: Some((tag, ignore)), context, flags: Some(flags) }, buffers)
    }

    fn fi_tsend(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, to: u64, tag: u64, context: usize) -> Count {
        send(ep, plain(to, None, context), Some(tag), &one(buffer, length)?)
    }

    fn fi_tsendv(ep: *mut fid_ep, iov: *const iovec, _desc: Ignored, count: usize, to: u64, tag: u64, context: usize) -> Count {
        send(ep, plain(to, None, context), Some(tag), &list(iov, count)?)
    }

    fn fi_tsendmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> Count {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, context, data, .. } = *input(message, "msg")?;
        send(ep, flagged(addr, data, context, flags), Some(tag), &list(msg_iov, iov_count)?)
    }

    fn fi_tinject(ep: *mut fid_ep, buffer: usize, length: usize, to: u64, tag: u64) -> Count {
        send(ep, injected(to, None), Some(tag), &one(buffer, length)?)
    }

    fn fi_tsenddata(ep: *mut fid_ep, buffer: usize, length: usize, _desc: Ignored, data: u64, to: u64, tag: u64, context: usize) -> Count {
        send(ep, plain(to, Some(data), context), Some(tag), &one(buffer, length)?)
    }

    fn fi_tinjectdata(ep: *mut fid_ep, buffer: usize, length: usize, data: u64, to: u64, tag: u64) -> Count {
        send(ep, injected(to, Some(data)), Some(tag), &one(buffer, length)?)
    }
}
