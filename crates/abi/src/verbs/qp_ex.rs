//! The `ibv_wr_*` calls. They build a batch, which `ibv_wr_complete` posts whole or not at all.

use std::ffi::c_void;
use std::ops::Range;

use ctypes::*;
use engine::opcodes::SendOps;
use engine::{
    Access, Atomic, Destination, ImmOrInvalidate, Operation, Payload, Remote, SendRequest, Sge, Transport, WindowType,
};
use wire::{Lkey, Rkey};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, Void, operations};

const FLUSH_RANGE: u8 = 0;
const FLUSH_REGION: u8 = 1;
const START: &str = "ibv_wr_start";

pub(crate) fn operations_of(transport: Transport, link: engine::LinkKind) -> u64 {
    (SendOps::of(transport) & if link == engine::LinkKind::Iwarp { SendOps::IWARP } else { SendOps::all() }).bits()
}

enum Data {
    Gather(Range<usize>),
    Inline(Range<usize>),
}

/// Its vectors keep their room from one batch to the next.
#[derive(Default)]
pub(crate) struct Batch {
    enabled: u64,
    requests: Vec<(SendRequest, Data)>,
    entries: Vec<Sge>,
    bytes: Vec<u8>,
    /// The first mistake. The building calls cannot fail, so `ibv_wr_complete` does.
    mistake: Option<Error>,
}

impl Batch {
    pub(crate) fn new(enabled: u64) -> Self {
        Self { enabled, ..Self::default() }
    }

    #[inline]
    fn last(&mut self) -> Result<&mut (SendRequest, Data), Error> {
        self.requests.last_mut().ok_or(Error::OutsideSection("a call that names the operation"))
    }

    #[inline]
    fn set_entries(&mut self, list: &[Sge]) -> Result<(), Error> {
        self.last()?.1 = Data::Gather(self.entries.len()..self.entries.len() + list.len());
        self.entries.extend_from_slice(list);
        Ok(())
    }

    #[inline]
    unsafe fn set_inline(&mut self, qp: &Qp, list: &[ibv_data_buf]) -> Result<(), Error> {
        qp.pair.check_inline(list.iter().fold(0, |total: u64, buffer| total.saturating_add(buffer.length as u64)))?;
        let start = self.bytes.len();
        for buffer in list {
            self.bytes.extend_from_slice(input_list(buffer.addr.cast(), buffer.length, "addr")?);
        }
        self.last()?.1 = Data::Inline(start..self.bytes.len());
        Ok(())
    }

    #[inline]
    fn post(&mut self, qp: &Qp) -> Result<(), Error> {
        self.mistake.take().map_or(Ok(()), Err)?;
        let payload = |data: &Data| match data {
            Data::Gather(range) => Payload::Gather(&self.entries[range.clone()]),
            Data::Inline(range) => Payload::Inline(&self.bytes[range.clone()]),
        };
        let mut poster = qp.pair.poster();
        (0..)
            .zip(&self.requests)
            .skip(1)
            .try_for_each(|(ahead, (request, data))| poster.check(request, payload(data), ahead))?;
        Ok(self.requests.iter().try_for_each(|(request, data)| poster.post(request, payload(data)))?)
    }
}

#[inline(always)]
unsafe fn section(qp: *mut ibv_qp_ex) -> Result<(&'static Qp, &'static Section<Batch>), Error> {
    let qp = inner::<ibv_qp>(qp.cast())?;
    Ok((
        qp,
        qp.batch
            .as_ref()
            .ok_or(engine::Error::Rule("the queue pair was made without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS"))?,
    ))
}

#[inline(always)]
unsafe fn build(qp: *mut ibv_qp_ex, step: impl FnOnce(&Qp, &mut Batch) -> Result<(), Error>) -> Result<(), Error> {
    let (qp, section) = section(qp)?;
    let batch = section.current(START)?;
    if let Err(mistake) = step(qp, batch) {
        batch.mistake.get_or_insert(mistake);
    }
    Ok(())
}

#[inline(always)]
unsafe fn add(qp: *mut ibv_qp_ex, operation: Result<Operation, Error>) -> Result<(), Error> {
    let fields = input(qp, "qp")?;
    build(qp, |qp, batch| {
        let operation = operation?;
        if !SendOps::from_bits_retain(batch.enabled).offers(&operation) {
            return Err(engine::Error::Rule("the operation was not among the queue pair's send_ops_flags").into());
        }
        let destination =
            if qp.pair.transport == Transport::XrcSend { Destination::Xrc(0) } else { Destination::Connected };
        let request = SendRequest { id: fields.wr_id, flags: send_flags(fields.wr_flags)?, operation, destination };
        batch.requests.push((request, Data::Gather(0..0)));
        Ok(())
    })
}

fn remote(rkey: u32, address: u64) -> Remote {
    Remote { address, rkey: Rkey(rkey) }
}

fn flush(remote: Remote, length: usize, placement: u8, level: u8) -> Result<Operation, Error> {
    if !(1..=3).contains(&placement) {
        return Err(engine::Error::invalid("type", placement, "some of enum ibv_placement_type").into());
    }
    let length = match level {
        FLUSH_RANGE => {
            Some(u32::try_from(length).map_err(|_| engine::Error::invalid("len", length as u64, "under 4 GiB"))?)
        }
        FLUSH_REGION => None,
        _ => return Err(engine::Error::invalid("level", level, "one of enum ibv_selectivity_level").into()),
    };
    Ok(Operation::Flush {
        remote,
        length,
        placement: Access::from_bits_truncate(u32::from(placement) * Access::FLUSH_GLOBAL.bits()),
    })
}

operations! {
    data_path;
    fn ibv_wr_start(qp: *mut ibv_qp_ex) -> Void {
        let batch = section(qp)?.1.begin();
        batch.requests.clear();
        batch.entries.clear();
        batch.bytes.clear();
        batch.mistake = None;
        Ok(())
    }

    fn ibv_wr_complete(qp: *mut ibv_qp_ex) -> OrErrno {
        let (qp, section) = section(qp)?;
        let outcome = section.current(START)?.post(qp);
        section.end();
        outcome
    }

    fn ibv_wr_abort(qp: *mut ibv_qp_ex) -> Void {
        section(qp).map(|(_, section)| section.end())
    }

    fn ibv_wr_send(qp: *mut ibv_qp_ex) -> Void {
        add(qp, Ok(Operation::Send(ImmOrInvalidate::None)))
    }

    fn ibv_wr_send_imm(qp: *mut ibv_qp_ex, data: u32) -> Void {
        add(qp, Ok(Operation::Send(ImmOrInvalidate::Immediate(data))))
    }

    fn ibv_wr_send_inv(qp: *mut ibv_qp_ex, rkey: u32) -> Void {
        add(qp, Ok(Operation::Send(ImmOrInvalidate::Invalidate(Rkey(rkey)))))
    }

    fn ibv_wr_send_tso(qp: *mut ibv_qp_ex, _header: *mut c_void, _size: u16, _mss: u16) -> Void {
        build(qp, |_, _| Err(engine::Error::Unsupported("segmentation offload").into()))
    }

    fn ibv_wr_rdma_write(qp: *mut ibv_qp_ex, rkey: u32, address: u64) -> Void {
        add(qp, Ok(Operation::Write(remote(rkey, address), None)))
    }

    fn ibv_wr_rdma_write_imm(qp: *mut ibv_qp_ex, rkey: u32, address: u64, data: u32) -> Void {
        add(qp, Ok(Operation::Write(remote(rkey, address), Some(data))))
    }

    fn ibv_wr_rdma_read(qp: *mut ibv_qp_ex, rkey: u32, address: u64) -> Void {
        add(qp, Ok(Operation::Read(remote(rkey, address))))
    }

    fn ibv_wr_atomic_cmp_swp(qp: *mut ibv_qp_ex, rkey: u32, address: u64, compare: u64, swap: u64) -> Void {
        add(qp, Ok(Operation::Atomic(remote(rkey, address), Atomic::CompareSwap { compare, swap })))
    }

    fn ibv_wr_atomic_fetch_add(qp: *mut ibv_qp_ex, rkey: u32, address: u64, addend: u64) -> Void {
        add(qp, Ok(Operation::Atomic(remote(rkey, address), Atomic::FetchAdd(addend))))
    }

    fn ibv_wr_atomic_write(qp: *mut ibv_qp_ex, rkey: u32, address: u64, value: *const c_void) -> Void {
        add(qp, Ok(Operation::AtomicWrite(remote(rkey, address))))?;
        build(qp, |qp, batch| batch.set_inline(qp, &[ibv_data_buf { addr: value.cast_mut(), length: 8 }]))
    }

    fn ibv_wr_flush(qp: *mut ibv_qp_ex, rkey: u32, address: u64, length: usize, placement: u8, level: u8) -> Void {
        add(qp, flush(remote(rkey, address), length, placement, level))
    }

    fn ibv_wr_bind_mw(qp: *mut ibv_qp_ex, mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) -> Void {
        add(qp, input(info, "bind_info").and_then(|info| binding(mw, WindowType::Two, rkey, info)))
    }

    fn ibv_wr_local_inv(qp: *mut ibv_qp_ex, rkey: u32) -> Void {
        add(qp, Ok(Operation::Invalidate(Rkey(rkey))))
    }

    fn ibv_wr_set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qpn: u32, qkey: u32) -> Void {
        build(qp, |qp, batch| datagram(&qp.pair, ah, qpn, qkey).and_then(|to| batch.last().map(|last| last.0.destination = to)))
    }

    fn ibv_wr_set_xrc_srqn(qp: *mut ibv_qp_ex, number: u32) -> Void {
        build(qp, |_, batch| batch.last().map(|last| last.0.destination = Destination::Xrc(number)))
    }

    fn ibv_wr_set_sge(qp: *mut ibv_qp_ex, lkey: u32, address: u64, length: u32) -> Void {
        build(qp, |_, batch| batch.set_entries(&[Sge { address, length, lkey: Lkey(lkey) }]))
    }

    fn ibv_wr_set_sge_list(qp: *mut ibv_qp_ex, length: usize, list: *const ibv_sge) -> Void {
        build(qp, |qp, batch| {
            qp.pair.check_entries(length)?;
            batch.set_entries(scatter_list(list, length)?)
        })
    }

    fn ibv_wr_set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) -> Void {
        build(qp, |qp, batch| batch.set_inline(qp, &[ibv_data_buf { addr, length }]))
    }

    fn ibv_wr_set_inline_data_list(qp: *mut ibv_qp_ex, length: usize, list: *const ibv_data_buf) -> Void {
        build(qp, |qp, batch| batch.set_inline(qp, input_list(list, length, "buf_list")?))
    }
}

pub(crate) fn table(qp_base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base,
        wr_atomic_cmp_swp: Some(ibv_wr_atomic_cmp_swp),
        wr_atomic_fetch_add: Some(ibv_wr_atomic_fetch_add),
        wr_bind_mw: Some(ibv_wr_bind_mw),
        wr_local_inv: Some(ibv_wr_local_inv),
        wr_rdma_read: Some(ibv_wr_rdma_read),
        wr_rdma_write: Some(ibv_wr_rdma_write),
        wr_rdma_write_imm: Some(ibv_wr_rdma_write_imm),
        wr_send: Some(ibv_wr_send),
        wr_send_imm: Some(ibv_wr_send_imm),
        wr_send_inv: Some(ibv_wr_send_inv),
        wr_send_tso: Some(ibv_wr_send_tso),
        wr_set_ud_addr: Some(ibv_wr_set_ud_addr),
        wr_set_xrc_srqn: Some(ibv_wr_set_xrc_srqn),
        wr_set_inline_data: Some(ibv_wr_set_inline_data),
        wr_set_inline_data_list: Some(ibv_wr_set_inline_data_list),
        wr_set_sge: Some(ibv_wr_set_sge),
        wr_set_sge_list: Some(ibv_wr_set_sge_list),
        wr_start: Some(ibv_wr_start),
        wr_complete: Some(ibv_wr_complete),
        wr_abort: Some(ibv_wr_abort),
        wr_atomic_write: Some(ibv_wr_atomic_write),
        wr_flush: Some(ibv_wr_flush),
        ..Default::default()
    }
}
