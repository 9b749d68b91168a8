//! Extended completion queues, which are read one completion and one field at a time.

use std::ffi::{c_int, c_uint};

use ctypes::*;
use engine::{Completion, CqOptions};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrNull, OrZero, Void, operations};

const STANDARD_FIELDS: u64 = 0x7f;
const TIMESTAMP_FIELDS: u64 = 1 << 7 | 1 << 11;
const HAS_FLAGS: u32 = 1;
const HAS_PARENT_DOMAIN: u32 = 1 << 1;
const SINGLE_THREADED: u32 = 1;
const IGNORE_OVERRUN: u32 = 1 << 1;

/// Returns 0 or, as it is no failure, ENOENT.
#[inline(always)]
unsafe fn step(cq: *mut ibv_cq_ex, queue: &Cq, current: &mut Option<Completion>) -> Result<c_int, Error> {
    let found = queue.queue.poll(1, |_, completion| *current = Some(*completion))?;
    let Some(completion) = current.as_ref().filter(|_| found == 1) else { return Ok(libc::ENOENT) };
    let cq = output(cq, "cq")?;
    (cq.wr_id, cq.status) = (completion.id, completion.status as u32);
    Ok(0)
}

#[inline(always)]
unsafe fn current(cq: *mut ibv_cq_ex) -> Result<&'static Completion, Error> {
    const START: &str = "ibv_start_poll";
    inner::<ibv_cq>(cq.cast())?.current.current(START)?.as_ref().ok_or(Error::OutsideSection(START))
}

macro_rules! fields {
    ($($name:ident -> $type:ty = $field:ident;)+) => {
        operations! {
            data_path;
            $(fn $name(cq: *mut ibv_cq_ex) -> OrZero<$type> { Ok(ibv_wc::from(current(cq)?).$field.into()) })+
        }
    };
}

fields! {
    ibv_wc_read_opcode -> u32 = opcode;
    ibv_wc_read_vendor_err -> u32 = vendor_err;
    ibv_wc_read_byte_len -> u32 = byte_len;
    ibv_wc_read_imm_data -> u32 = imm_data;
    ibv_wc_read_qp_num -> u32 = qp_num;
    ibv_wc_read_src_qp -> u32 = src_qp;
    ibv_wc_read_wc_flags -> c_uint = wc_flags;
    ibv_wc_read_slid -> u32 = slid;
    ibv_wc_read_sl -> u8 = sl;
    ibv_wc_read_dlid_path_bits -> u8 = dlid_path_bits;
}

operations! {
    data_path;
    fn ibv_start_poll(cq: *mut ibv_cq_ex, _attr: *mut ibv_poll_cq_attr) -> OrErrno<c_int> {
        let queue = inner::<ibv_cq>(cq.cast())?;
        let outcome = step(cq, queue, queue.current.begin());
        if !matches!(outcome, Ok(0)) {
            queue.current.end();
        }
        outcome
    }

    fn ibv_next_poll(cq: *mut ibv_cq_ex) -> OrErrno<c_int> {
        let queue = inner::<ibv_cq>(cq.cast())?;
        step(cq, queue, queue.current.current("ibv_start_poll")?)
    }

    fn ibv_end_poll(cq: *mut ibv_cq_ex) -> Void {
        inner::<ibv_cq>(cq.cast()).map(|queue| queue.current.end())
    }

    fn ibv_wc_read_completion_ts(cq: *mut ibv_cq_ex) -> OrZero<u64> {
        Ok(current(cq)?.timestamp)
    }

    fn ibv_wc_read_completion_wallclock_ns(cq: *mut ibv_cq_ex) -> OrZero<u64> {
        Ok(wall_clock::time_of_day(current(cq)?.timestamp))
    }
}

operations! {
    control_path;
    fn ibv_create_cq_ex(context: *mut ibv_context, attr: *mut ibv_cq_init_attr_ex) -> OrNull<ibv_cq_ex> {
        let attr = input(attr, "cq_attr")?;
        only_bits(attr.comp_mask, (HAS_FLAGS | HAS_PARENT_DOMAIN).into(), "those options for a completion queue")?;
        only_bits(attr.wc_flags, STANDARD_FIELDS | TIMESTAMP_FIELDS, "VLAN, flow-tag or tag-matching fields in completions")?;
        let flags = if attr.comp_mask & HAS_FLAGS == 0 { 0 } else { attr.flags };
        only_bits(flags, (SINGLE_THREADED | IGNORE_OVERRUN).into(), "those flags for a completion queue")?;
        let shape = ibv_cq_ex {
            context,
            channel: attr.channel,
            cq_context: attr.cq_context,
            cqe: attr.cqe.try_into().unwrap_or(c_int::MAX),
            start_poll: Some(ibv_start_poll),
            next_poll: Some(ibv_next_poll),
            end_poll: Some(ibv_end_poll),
            read_opcode: Some(ibv_wc_read_opcode),
            read_vendor_err: Some(ibv_wc_read_vendor_err),
            read_byte_len: Some(ibv_wc_read_byte_len),
            read_imm_data: Some(ibv_wc_read_imm_data),
            read_qp_num: Some(ibv_wc_read_qp_num),
            read_src_qp: Some(ibv_wc_read_src_qp),
            read_wc_flags: Some(ibv_wc_read_wc_flags),
            read_slid: Some(ibv_wc_read_slid),
            read_sl: Some(ibv_wc_read_sl),
            read_dlid_path_bits: Some(ibv_wc_read_dlid_path_bits),
            read_completion_ts: Some(ibv_wc_read_completion_ts),
            read_completion_wallclock_ns: Some(ibv_wc_read_completion_wallclock_ns),
            ..Default::default()
        };
        let options = CqOptions { timestamps: attr.wc_flags & TIMESTAMP_FIELDS != 0, ignore_overrun: flags & IGNORE_OVERRUN != 0, ..Default::default() };
        Ok(create_cq(shape, attr.comp_vector, options)?.cast())
    }
}
