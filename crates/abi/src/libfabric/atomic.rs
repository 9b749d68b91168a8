//! Atomics. Every count that C gives is in elements, and becomes bytes in [`bytes_of`] alone.

use provider::AtomicForm::{self, Base, Compare, Fetch};
use provider::{AtomicBuffers, AtomicOperation, RemoteRange, TransmitArgs, Version};

use super::messages::{Ignored, flagged, gather, injected, plain};
use super::*;

table! {
    CALLS: fi_ops_atomic {
        write: fi_atomic,
        writev: fi_atomicv,
        writemsg: fi_atomicmsg,
        inject: fi_inject_atomic,
        readwrite: fi_fetch_atomic,
        readwritev: fi_fetch_atomicv,
        readwritemsg: fi_fetch_atomicmsg,
        compwrite: fi_compare_atomic,
        compwritev: fi_compare_atomicv,
        compwritemsg: fi_compare_atomicmsg,
        writevalid: fi_atomicvalid,
        readwritevalid: fi_fetch_atomicvalid,
        compwritevalid: fi_compare_atomicvalid,
    }
}

pub fn calls() -> &'static fi_ops_atomic {
    CALLS
}

/// The operands, the values to compare and the results, as far as a call has them.
type Lists<'a> = [&'a [fi_ioc]; 3];

enum Target {
    /// An address and a key, for as many elements as the call has.
    One(u64, u64),
    List(*const fi_rma_ioc, usize),
}

/// A count that would overflow is far above the limit, and is refused as such.
fn bytes_of(count: usize, atomic: AtomicOperation) -> usize {
    count.min(u32::MAX as usize) * atomic.element_size()
}

unsafe fn iocs<'a>(list: *const fi_ioc, count: usize) -> Result<&'a [fi_ioc], Error> {
    input_list(list, count, "iov")
}

unsafe fn start(
    ep: *mut fid_ep,
    transfer: TransmitArgs,
    what: (AtomicForm, u32, u32),
    lists: Lists,
    target: Target,
) -> Result<isize, Error> {
    let (opened, (form, datatype, op)) = (inner(ep)?, what);
    let atomic = AtomicOperation::new(form, op, datatype, opened.version)?;
    let buffers = |list: &[fi_ioc]| gather(list.iter().map(|piece| (piece.addr, bytes_of(piece.count, atomic))));
    // A read has no operands, and may give NULL for them.
    let operands = buffers(if atomic.writes() { lists[0] } else { &[] })?;
    let buffers = AtomicBuffers { operands, compares: buffers(lists[1])?, results: buffers(lists[2])? };
    let remote = match target {
        Target::One(address, key) => {
            [RemoteRange { address, length: buffers.target_bytes(atomic), key }].into_iter().collect()
        }
        Target::List(list, count) => rma::ranges(list, count, |piece| RemoteRange {
            address: piece.addr,
            length: bytes_of(piece.count, atomic),
            key: piece.key,
        })?,
    };
    opened.endpoint.atomic(transfer, atomic, buffers, &remote)?;
    Ok(0)
}

unsafe fn by_message(
    ep: *mut fid_ep,
    form: AtomicForm,
    message: *const fi_msg_atomic,
    rest: [&[fi_ioc]; 2],
    flags: u64,
) -> Result<isize, Error> {
    let message = input(message, "msg")?;
    let operands = if message.msg_iov.is_null() { &[] } else { iocs(message.msg_iov, message.iov_count)? };
    let transfer = flagged(message.addr, message.data, message.context, flags);
    let target = Target::List(message.rma_iov, message.rma_iov_count);
    start(ep, transfer, (form, message.datatype, message.op), [operands, rest[0], rest[1]], target)
}

/// Programs ask about every combination, so an unsupported one is not reported on stderr.
fn query(form: AtomicForm, datatype: u32, op: u32, version: Version) -> Result<AtomicOperation, Error> {
    AtomicOperation::new(form, op, datatype, version).map_err(|error| Error::Silent(error.errno()))
}

unsafe fn valid(form: AtomicForm, ep: *mut fid_ep, datatype: u32, op: u32, count: *mut usize) -> Result<(), Error> {
    let opened = inner(ep)?;
    let atomic = query(form, datatype, op, opened.version)?;
    if !opened.endpoint.offers(atomic) {
        return Err(Error::Silent(libc::EOPNOTSUPP));
    }
    *output(count, "count")? = atomic.max_count();
    Ok(())
}

operations! {
    data_path;
    fn fi_atomic(ep: *mut fid_ep, addr: usize, count: usize, _desc: Ignored, peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: usize) -> Count {
        start(ep, plain(peer, None, context), (Base, datatype, op), [&[fi_ioc { addr, count }], &[], &[]], Target::One(address, key))
    }

    fn fi_atomicv(ep: *mut fid_ep, iov: *const fi_ioc, _desc: Ignored, count: usize, peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: usize) -> Count {
        start(ep, plain(peer, None, context), (Base, datatype, op), [iocs(iov, count)?, &[], &[]], Target::One(address, key))
    }

    fn fi_atomicmsg(ep: *mut fid_ep, message: *const fi_msg_atomic, flags: u64) -> Count {
        by_message(ep, Base, message, [&[], &[]], flags)
    }

    fn fi_inject_atomic(ep: *mut fid_ep, addr: usize, count: usize, peer: u64, address: u64, key: u64, datatype: u32, op: u32) -> Count {
        start(ep, injected(peer, None), (Base, datatype, op), [&[fi_ioc { addr, count }], &[], &[]], Target::One(address, key))
    }

    fn fi_fetch_atomic(
        ep: *mut fid_ep, addr: usize, count: usize, _desc: Ignored, result: usize, _result_desc: Ignored,
        peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: usize,
    ) -> Count {
        let lists: Lists = [&[fi_ioc { addr, count }], &[], &[fi_ioc { addr: result, count }]];
        start(ep, plain(peer, None, context), (Fetch, datatype, op), lists, Target::One(address, key))
    }

    fn fi_fetch_atomicv(
        ep: *mut fid_ep, iov: *const fi_ioc, _desc: Ignored, count: usize,
        results: *const fi_ioc, _result_desc: Ignored, result_count: usize,
        peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: usize,
    ) -> Count {
        let lists = [if iov.is_null() { &[] } else { iocs(iov, count)? }, &[], iocs(results, result_count)?];
        start(ep, plain(peer, None, context), (Fetch, datatype, op), lists, Target::One(address, key))
    }

    fn fi_fetch_atomicmsg(ep: *mut fid_ep, message: *const fi_msg_atomic, results: *const fi_ioc, _result_desc: Ignored, result_count: usize, flags: u64) -> Count {
        by_message(ep, Fetch, message, [&[], iocs(results, result_count)?], flags)
    }

    fn fi_compare_atomic(
        ep: *mut fid_ep, addr: usize, count: usize, _desc: Ignored, compare: usize, _compare_desc: Ignored,
        result: usize, _result_desc: Ignored, peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: usize,
    ) -> Count {
        let lists: Lists = [&[fi_ioc { addr, count }], &[fi_ioc { addr: compare, count }], &[fi_ioc { addr: result, count }]];
        start(ep, plain(peer, None, context), (Compare, datatype, op), lists, Target::One(address, key))
    }

    fn fi_compare_atomicv(
        ep: *mut fid_ep, iov: *const fi_ioc, _desc: Ignored, count: usize,
        compares: *const fi_ioc, _compare_desc: Ignored, compare_count: usize,
        results: *const fi_ioc, _result_desc: Ignored, result_count: usize,
        peer: u64, address: u64, key: u64, datatype: u32, op: u32, context: usize,
    ) -> Count {
        let lists = [iocs(iov, count)?, iocs(compares, compare_count)?, iocs(results, result_count)?];
        start(ep, plain(peer, None, context), (Compare, datatype, op), lists, Target::One(address, key))
    }

    fn fi_compare_atomicmsg(
        ep: *mut fid_ep, message: *const fi_msg_atomic, compares: *const fi_ioc, _compare_desc: Ignored, compare_count: usize,
        results: *const fi_ioc, _result_desc: Ignored, result_count: usize, flags: u64,
    ) -> Count {
        by_message(ep, Compare, message, [iocs(compares, compare_count)?, iocs(results, result_count)?], flags)
    }

    fn fi_atomicvalid(ep: *mut fid_ep, datatype: u32, op: u32, count: *mut usize) -> Status {
        valid(Base, ep, datatype, op, count)
    }

    fn fi_fetch_atomicvalid(ep: *mut fid_ep, datatype: u32, op: u32, count: *mut usize) -> Status {
        valid(Fetch, ep, datatype, op, count)
    }

    fn fi_compare_atomicvalid(ep: *mut fid_ep, datatype: u32, op: u32, count: *mut usize) -> Status {
        valid(Compare, ep, datatype, op, count)
    }

    fn fi_query_atomic(domain: *mut fid_domain, datatype: u32, op: u32, attributes: *mut fi_atomic_attr, flags: u64) -> Status {
        let form = match flags {
            0 => Base,
            FETCH_ATOMIC => Fetch,
            COMPARE_ATOMIC => Compare,
            _ if flags & TAGGED != 0 => return Err(Error::Silent(libc::EOPNOTSUPP)),
            _ => return Err(provider::Error::Flags(flags).into()),
        };
        let atomic = query(form, datatype, op, inner(domain)?.fabric.version())?;
        *output(attributes, "attr")? = fi_atomic_attr { count: atomic.max_count(), size: atomic.element_size() };
        Ok(())
    }
}
