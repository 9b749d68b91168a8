//! Posting lists of work requests.

use arrayvec::ArrayVec;
use ctypes::*;
use engine::limits::MAX_INLINE;
use engine::{
    Access, Atomic, Binding, Destination, ImmOrInvalidate, Operation, Payload, Poster, QueuePair, ReceivePoster,
    Remote, SendFlags, SendRequest, Sge, Transport, WindowType,
};
use wire::{Qpn, Rkey};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, operations};

const BIND_MW: u32 = 8;
const INLINE: u32 = 1 << 3;
const CHECKSUM: u32 = 1 << 4;

#[inline(always)]
pub(crate) unsafe fn scatter_list<'a>(list: *const ibv_sge, length: usize) -> Result<&'a [Sge], Error> {
    const { assert!(size_of::<Sge>() == size_of::<ibv_sge>() && align_of::<Sge>() == align_of::<ibv_sge>()) };
    input_list(list.cast(), length, "sg_list")
}

#[inline(always)]
pub(crate) fn send_flags(bits: u32) -> Result<SendFlags, Error> {
    if bits & CHECKSUM != 0 {
        return Err(engine::Error::Unsupported("checksum offload").into());
    }
    Ok(SendFlags::from_c(bits))
}

pub(crate) unsafe fn datagram(pair: &QueuePair, ah: *mut ibv_ah, qpn: u32, qkey: u32) -> Result<Destination, Error> {
    pair.check_owns(inner(ah)?)?;
    Ok(Destination::Datagram { address: inner(ah)?.address, qpn: Qpn::new(qpn), qkey })
}

/// Only the low byte of `rkey` is the program's to choose.
pub(crate) unsafe fn binding(
    mw: *mut ibv_mw,
    kind: WindowType,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Operation, Error> {
    if input(mw, "mw")?.type_ != kind as u32 {
        return Err(engine::Error::Rule(
            "a window of type 1 is bound by ibv_bind_mw, and one of type 2 by a work request",
        )
        .into());
    }
    Ok(Operation::Bind(Binding {
        rkey: Rkey(inner(mw)?.rkey().0 & !0xff | rkey & 0xff),
        region: optional(info.mr)?.map(engine::Region::lkey),
        address: info.addr,
        length: info.length,
        access: Access::from_c(info.mw_access_flags)?,
    }))
}

#[inline(always)]
unsafe fn request(wr: &ibv_send_wr, pair: &QueuePair) -> Result<SendRequest, Error> {
    // SAFETY: the members are integers and pointers, of which the opcode and the type say which are meant.
    let (rdma, atomic, ud, xrc, bind) =
        unsafe { (&wr.wr.rdma, &wr.wr.atomic, &wr.wr.ud, &wr.qp_type.xrc, &wr.ext.bind_mw) };
    let remote = || Remote { address: rdma.remote_addr, rkey: Rkey(rdma.rkey) };
    let word = || Remote { address: atomic.remote_addr, rkey: Rkey(atomic.rkey) };
    let operation = match wr.opcode {
        0 => Operation::Write(remote(), None),
        1 => Operation::Write(remote(), Some(wr.imm_data)),
        2 => Operation::Send(ImmOrInvalidate::None),
        3 => Operation::Send(ImmOrInvalidate::Immediate(wr.imm_data)),
        4 => Operation::Read(remote()),
        5 => Operation::Atomic(word(), Atomic::CompareSwap { compare: atomic.compare_add, swap: atomic.swap }),
        6 => Operation::Atomic(word(), Atomic::FetchAdd(atomic.compare_add)),
        7 => Operation::Invalidate(Rkey(wr.imm_data)),
        BIND_MW => binding(bind.mw, WindowType::Two, bind.rkey, &bind.bind_info)?,
        9 => Operation::Send(ImmOrInvalidate::Invalidate(Rkey(wr.imm_data))),
        15 => Operation::AtomicWrite(remote()),
        10 | 11 => return Err(engine::Error::Unsupported("segmentation offload or vendor opcodes").into()),
        14 => return Err(engine::Error::Rule("a flush is posted with ibv_wr_flush").into()),
        other => return Err(engine::Error::invalid("opcode", other, "one of enum ibv_wr_opcode").into()),
    };
    let destination = match pair.transport {
        // Other operations have their own use for these bytes, and are refused for what they are.
        Transport::Ud if matches!(operation, Operation::Send(_)) => {
            datagram(pair, ud.ah, ud.remote_qpn, ud.remote_qkey)?
        }
        Transport::XrcSend => Destination::Xrc(xrc.remote_srqn),
        _ => Destination::Connected,
    };
    Ok(SendRequest { id: wr.wr_id, flags: send_flags(wr.send_flags)?, operation, destination })
}

#[inline(always)]
unsafe fn bytes_of<'a>(sge: &Sge) -> Result<&'a [u8], Error> {
    input_list(sge.address as *const u8, sge.length as usize, "an inline entry's addr")
}

/// Inside the list's loop it would spend half its time moving values between turns of that.
#[inline(never)]
unsafe fn post_one(pair: &QueuePair, poster: &mut Poster<'_>, wr: &ibv_send_wr) -> Result<(), Error> {
    let request = request(wr, pair)?;
    let list = match request.operation {
        Operation::Bind(_) | Operation::Invalidate(_) => &[],
        _ => scatter_list(wr.sg_list, count("num_sge", wr.num_sge)? as usize)?,
    };
    let mut joined;
    let payload = match list {
        // As on cards, the flag means nothing where data comes back.
        _ if wr.send_flags & INLINE == 0 || request.operation.fills_local_memory() => Payload::Gather(list),
        [only] => Payload::Inline(bytes_of(only)?),
        _ => {
            pair.check_entries(list.len())?;
            pair.check_inline(list.iter().map(|sge| u64::from(sge.length)).sum())?;
            joined = ArrayVec::<u8, { MAX_INLINE as usize }>::new();
            for sge in list {
                joined.try_extend_from_slice(bytes_of(sge)?).expect("checked against the limit");
            }
            Payload::Inline(&joined)
        }
    };
    match poster.post(&request, payload) {
        Ok(()) if wr.opcode != BIND_MW => Ok(()),
        outcome => finish_rare_post(pair, poster, wr, outcome),
    }
}

/// What the cards' libraries do about a request that has bound a window or been refused.
#[cold]
unsafe fn finish_rare_post(
    pair: &QueuePair,
    poster: &mut Poster<'_>,
    wr: &ibv_send_wr,
    outcome: engine::Result<()>,
) -> Result<(), Error> {
    match (request(wr, pair)?, outcome) {
        // Intel's library shows the new key in the window. That of a ConnectX leaves this to the program.
        (SendRequest { operation: Operation::Bind(binding), .. }, Ok(())) if !pair.limits().is_mlx5 => {
            // SAFETY: the opcode says that this member is meant.
            output(unsafe { wr.ext.bind_mw.mw }, "mw")?.rkey = binding.rkey.0;
            Ok(())
        }
        // They do not look whether the type of queue pair has the opcode, so it is the card that fails the request.
        (request, Err(engine::Error::WrongTransport { transport: Transport::Uc | Transport::Ud, .. })) => {
            Ok(poster.post_to_fail(&request)?)
        }
        (_, outcome) => Ok(outcome?),
    }
}

/// Walks a list, and on failure leaves in `bad_wr` the request that it stopped at.
#[inline(always)]
unsafe fn with_bad_wr<W>(
    first: *mut W,
    bad_wr: *mut *mut W,
    post: impl FnOnce(&mut *mut W) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut current = first;
    post(&mut current).inspect_err(|_| output(bad_wr, "bad_wr").into_iter().for_each(|bad| *bad = current))
}

#[inline(always)]
unsafe fn post_receives(mut poster: ReceivePoster<'_>, current: &mut *mut ibv_recv_wr) -> Result<(), Error> {
    while let Some(wr) = present(*current) {
        poster.post(wr.wr_id, scatter_list(wr.sg_list, count("num_sge", wr.num_sge)? as usize)?)?;
        *current = wr.next;
    }
    Ok(())
}

operations! {
    data_path;
    fn ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad_wr: *mut *mut ibv_send_wr) -> OrErrno {
        with_bad_wr(wr, bad_wr, |current| {
            let pair = &inner(qp)?.pair;
            let mut poster = pair.poster();
            while let Some(wr) = present(*current) {
                post_one(pair, &mut poster, wr)?;
                *current = wr.next;
            }
            Ok(())
        })
    }

    fn ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> OrErrno {
        with_bad_wr(wr, bad_wr, |current| post_receives(inner(qp)?.pair.receive_poster()?, current))
    }

    fn ibv_post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> OrErrno {
        with_bad_wr(wr, bad_wr, |current| post_receives(inner(srq)?.poster(), current))
    }

    fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> OrErrno {
        let (bind, old) = (input(bind, "mw_bind")?, input(mw, "mw")?.rkey);
        let rkey = old & !0xff | old.wrapping_add(1) & 0xff;
        let operation = binding(mw, WindowType::One, rkey, &bind.bind_info)?;
        let request = SendRequest { id: bind.wr_id, flags: send_flags(bind.send_flags)?, operation, destination: Destination::Connected };
        inner(qp)?.pair.poster().post(&request, Payload::Gather(&[]))?;
        output(mw, "mw")?.rkey = rkey;
        Ok(())
    }
}
