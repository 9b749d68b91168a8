//! Formats arguments and results. It reads only memory that the call itself reads or has written, and relies on the
//! safety contract of the functions in [`crate::hook`], which are its only callers.

use std::any::{Any, type_name};
use std::ffi::{CStr, c_char, c_int};

use ctypes::*;
use engine::{Access, Mask, QpState, Transport};
use wire::cm::{CmEventType, PortSpace};
use wire::{AsyncEventType, Code, Gid, Mtu, WcStatus};

/// The most requests, entries or completions that one line shows.
const MAX_SHOWN: usize = 16;
const OPERATIONS: [&str; 10] = [
    "RDMA_WRITE",
    "RDMA_WRITE_WITH_IMM",
    "SEND",
    "SEND_WITH_IMM",
    "RDMA_READ",
    "ATOMIC_CMP_AND_SWP",
    "ATOMIC_FETCH_AND_ADD",
    "LOCAL_INV",
    "BIND_MW",
    "SEND_WITH_INV",
];
const COMPLETED: [&str; 7] = ["SEND", "RDMA_WRITE", "RDMA_READ", "COMP_SWAP", "FETCH_ADD", "BIND_MW", "LOCAL_INV"];
const SEND_FLAGS: [&str; 4] = ["FENCE", "SIGNALED", "SOLICITED", "INLINE"];

/// A value of any C type.
pub struct Argument<'a> {
    name: &'static str,
    value: &'a dyn Any,
    /// Present for a pointer.
    address: Option<usize>,
}

impl<'a> Argument<'a> {
    pub fn new<T: Any>(name: &'static str, value: &'a T) -> Self {
        let is_pointer = type_name::<T>().starts_with('*') && size_of::<T>() == size_of::<usize>();
        // SAFETY: it is a pointer, and as large as an address.
        Self { name, value, address: is_pointer.then(|| unsafe { std::mem::transmute_copy(value) }) }
    }

    fn integer(&self) -> Option<i128> {
        macro_rules! any_of {
            ($($type:ty),+) => { None$(.or(self.value.downcast_ref::<$type>().map(|&number| number as i128)))+ };
        }
        any_of!(u8, u16, u32, u64, usize, c_int, isize)
    }

    pub(crate) fn as_int(&self) -> i128 {
        self.integer().unwrap_or(0)
    }

    /// The value, if it is a pointer to `T` and not null.
    pub(crate) fn pointer<T: 'static>(&self) -> Option<*mut T> {
        let constant = || self.value.downcast_ref::<*const T>().map(|pointer| pointer.cast_mut());
        self.value.downcast_ref::<*mut T>().copied().or_else(constant).filter(|pointer| !pointer.is_null())
    }

    fn target<T: 'static>(&self) -> Option<&T> {
        present(self.pointer()?)
    }

    fn plain(&self) -> String {
        match (self.address, self.integer()) {
            (Some(0), _) => "NULL".into(),
            (Some(address), _) => format!("{address:#x}"),
            (_, None) => "?".into(),
            (_, Some(bits)) if self.name == "access" => access(bits as u32),
            (_, Some(bits)) if ["key", "addr", "iova", "qpn", "mask"].iter().any(|word| self.name.contains(word)) => {
                format!("{bits:#x}")
            }
            (_, Some(number)) if self.name == "ps" => PortSpace::from_number(number as u64)
                .map_or(number.to_string(), |space| format!("{space:?}").to_uppercase()),
            (_, Some(number)) => number.to_string(),
        }
    }
}

fn present<'a, T>(pointer: *const T) -> Option<&'a T> {
    // SAFETY: the pointer is reachable from the arguments of a hooked call, so it is null or points at a live value.
    unsafe { pointer.as_ref() }
}

/// The array at `first`, or nothing if that is null.
fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the pointer and the count come from a hooked call, which reads or has written as many elements.
    if first.is_null() || count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

fn named(names: &[&str], number: u32) -> String {
    names.get(number as usize).map_or(number.to_string(), |&name| name.into())
}

fn flags<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Some(names.collect::<Vec<_>>().join("|")).filter(|joined| !joined.is_empty()).unwrap_or("0".into())
}

fn access(bits: u32) -> String {
    flags(Access::from_bits_truncate(bits).iter_names().map(|(name, _)| name))
}

fn code<C: Code>(number: u32) -> String {
    C::from_number(number).map_or(number.to_string(), |code| code.name().into())
}

fn list(items: impl Iterator<Item = String>) -> String {
    let mut items: Vec<_> = items.take(MAX_SHOWN + 1).collect();
    items.iter_mut().skip(MAX_SHOWN).for_each(|beyond| *beyond = "...".into());
    format!("[{}]", items.join(", "))
}

fn entries(first: *const ibv_sge, count: c_int) -> String {
    let all = array(first, (count.max(0) as usize).min(MAX_SHOWN + 1));
    list(all.iter().map(|sge| format!("{} B at {:#x} lkey={:#x}", sge.length, sge.addr, sge.lkey)))
}

fn send_request(wr: &ibv_send_wr) -> String {
    // SAFETY: the members are integers, of which the opcode says which are meant.
    let (rdma, atomic) = unsafe { (&wr.wr.rdma, &wr.wr.atomic) };
    let remote = match wr.opcode {
        0 | 1 | 4 => format!(" remote_addr={:#x} rkey={:#x}", rdma.remote_addr, rdma.rkey),
        5 | 6 => {
            format!(" remote_addr={:#x} rkey={:#x} compare_add={}", atomic.remote_addr, atomic.rkey, atomic.compare_add)
        }
        _ => String::new(),
    };
    let extra = match wr.opcode {
        1 | 3 => format!(" imm_data={:#x}", u32::from_be(wr.imm_data)),
        5 => format!(" swap={}", atomic.swap),
        7 | 9 => format!(" invalidate_rkey={:#x}", wr.imm_data),
        _ => String::new(),
    };
    let set = flags((0..).zip(SEND_FLAGS).filter(|(bit, _)| wr.send_flags >> bit & 1 != 0).map(|(_, name)| name));
    let buffers = entries(wr.sg_list, if matches!(wr.opcode, 7 | 8) { 0 } else { wr.num_sge });
    format!("{{wr_id={} {} flags={set} {buffers}{remote}{extra}}}", wr.wr_id, named(&OPERATIONS, wr.opcode))
}

fn completion(wc: &ibv_wc) -> String {
    let work = match (wc.status, wc.opcode) {
        (1.., _) => String::new(),
        (_, 128) => format!(" RECV {} B", wc.byte_len),
        (_, 129) => format!(" RECV_RDMA_WITH_IMM {} B", wc.byte_len),
        (_, opcode) => format!(" {}", named(&COMPLETED, opcode)),
    };
    format!("{{wr_id={} {}{work} qp_num={:#x}}}", wc.wr_id, code::<WcStatus>(wc.status), wc.qp_num)
}

fn route(attr: &ibv_ah_attr) -> String {
    match attr.is_global {
        0 => format!("{{dlid={} is_global=0}}", attr.dlid),
        _ => format!("{{dlid={} dgid={} sgid_index={}}}", attr.dlid, Gid::from(attr.grh.dgid), attr.grh.sgid_index),
    }
}

fn attributes(attr: &ibv_qp_attr, mask: Mask) -> String {
    let state = |number| QpState::from_number(number).map_or(number.to_string(), |state| state.to_string());
    let fields = mask.iter_names().map(|(name, attribute)| {
        let value = match attribute {
            Mask::STATE => state(attr.qp_state),
            Mask::CUR_STATE => state(attr.cur_qp_state),
            Mask::ACCESS_FLAGS => access(attr.qp_access_flags),
            Mask::PKEY_INDEX => attr.pkey_index.to_string(),
            Mask::PORT => attr.port_num.to_string(),
            Mask::QKEY => format!("{:#x}", attr.qkey),
            Mask::AV => route(&attr.ah_attr),
            Mask::PATH_MTU => Mtu::from_code(attr.path_mtu).map_or(attr.path_mtu, Mtu::bytes).to_string(),
            Mask::TIMEOUT => attr.timeout.to_string(),
            Mask::RETRY_CNT => attr.retry_cnt.to_string(),
            Mask::RNR_RETRY => attr.rnr_retry.to_string(),
            Mask::RQ_PSN => format!("{:#x}", attr.rq_psn),
            Mask::SQ_PSN => format!("{:#x}", attr.sq_psn),
            Mask::MAX_QP_RD_ATOMIC => attr.max_rd_atomic.to_string(),
            Mask::MAX_DEST_RD_ATOMIC => attr.max_dest_rd_atomic.to_string(),
            Mask::MIN_RNR_TIMER => attr.min_rnr_timer.to_string(),
            Mask::DEST_QPN => format!("{:#x}", attr.dest_qp_num),
            _ => return name.to_owned(),
        };
        format!("{name}={value}")
    });
    format!("{{{}}}", fields.collect::<Vec<_>>().join(" "))
}

fn qp_init_attr(qp_type: u32, cap: ibv_qp_cap, sq_sig_all: c_int) -> String {
    let transport = Transport::from_number(qp_type).map_or(qp_type.to_string(), |known| known.to_string());
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    format!(
        "{{{transport} max_send_wr={max_send_wr} max_recv_wr={max_recv_wr} max_send_sge={max_send_sge} \
         max_recv_sge={max_recv_sge} max_inline_data={max_inline_data} sq_sig_all={sq_sig_all}}}"
    )
}

/// Tries each `name: Type => text` on a pointer.
macro_rules! by_type {
    ($argument:expr; $($name:ident: $type:ty => $text:expr,)+) => {
        None$(.or_else(|| $argument.target::<$type>().map(|$name| $text)))+
    };
}

fn handle(argument: &Argument<'_>) -> Option<String> {
    by_type! { argument;
        qp: ibv_qp => format!("QP {:#x}", qp.qp_num),
        qp: ibv_qp_ex => format!("QP {:#x}", qp.qp_base.qp_num),
        mr: ibv_mr => format!("{{lkey={:#x} rkey={:#x}}}", mr.lkey, mr.rkey),
    }
}

fn input(call: &str, argument: &Argument<'_>, all: &[Argument<'_>]) -> Option<String> {
    if call.contains("query") || call.starts_with("ibv_init") || call.starts_with("rdma_init") {
        return handle(argument);
    }
    if let Some(text) = argument.pointer::<c_char>().filter(|_| matches!(argument.name, "node" | "service")) {
        // SAFETY: arguments of these names are C strings.
        return Some(format!("{:?}", unsafe { CStr::from_ptr(text) }));
    }
    let mask = || Mask::from_bits_truncate(all.iter().find(|it| it.name == "mask").map_or(0, Argument::as_int) as u32);
    // SAFETY: a socket address that a call takes is as long as its family says.
    let address = || unsafe { sockaddr::read(argument.pointer::<libc::sockaddr>()?) }.ok().flatten();
    handle(argument).or_else(|| address().map(|address| address.to_string())).or_else(|| by_type! { argument;
        wr: ibv_send_wr => list(std::iter::successors(Some(wr), |wr| present(wr.next)).map(send_request)),
        wr: ibv_recv_wr => {
            let chain = std::iter::successors(Some(wr), |wr| present(wr.next));
            list(chain.map(|wr| format!("{{wr_id={} {}}}", wr.wr_id, entries(wr.sg_list, wr.num_sge))))
        },
        attr: ibv_qp_attr => attributes(attr, mask()),
        attr: ibv_ah_attr => route(attr),
        init: ibv_qp_init_attr => qp_init_attr(init.qp_type, init.cap, init.sq_sig_all),
        init: ibv_qp_init_attr_ex => qp_init_attr(init.qp_type, init.cap, init.sq_sig_all),
        init: ibv_srq_init_attr => format!("{{max_wr={} max_sge={}}}", init.attr.max_wr, init.attr.max_sge),
        init: ibv_srq_init_attr_ex => format!("{{max_wr={} max_sge={}}}", init.attr.max_wr, init.attr.max_sge),
        attr: ibv_srq_attr => format!("{{max_wr={} srq_limit={}}}", attr.max_wr, attr.srq_limit),
        attr: ibv_cq_init_attr_ex => format!("{{cqe={} wc_flags={:#x}}}", attr.cqe, attr.wc_flags),
        event: rdma_cm_event => code::<CmEventType>(event.event),
        given: rdma_conn_param => format!(
            "{{private_data_len={} responder_resources={} initiator_depth={} retry_count={} rnr_retry_count={}}}",
            given.private_data_len, given.responder_resources, given.initiator_depth, given.retry_count, given.rnr_retry_count
        ),
    })
}

pub fn inputs(call: &str, all: &[Argument<'_>]) -> String {
    let show = |argument: &Argument<'_>| {
        format!(
            "{}={}",
            argument.name.trim_start_matches('_'),
            input(call, argument, all).unwrap_or_else(|| argument.plain())
        )
    };
    all.iter().map(show).collect::<Vec<_>>().join(", ")
}

pub fn result(result: &Argument<'_>) -> String {
    if result.value.is::<()>() {
        String::new()
    } else {
        format!(" = {}", handle(result).unwrap_or_else(|| result.plain()))
    }
}

/// What a call that succeeded has written.
pub fn outputs(call: &str, all: &[Argument<'_>], result: &Argument<'_>) -> String {
    let show = |argument: &Argument<'_>| match call {
        "ibv_poll_cq" => {
            Some(list(array(argument.pointer::<ibv_wc>()?, result.as_int() as usize).iter().map(completion)))
        }
        "ibv_start_poll" | "ibv_next_poll" => {
            argument.target().map(|cq: &ibv_cq_ex| format!("{{wr_id={} {}}}", cq.wr_id, code::<WcStatus>(cq.status)))
        }
        "ibv_query_qp" | "rdma_init_qp_attr" => {
            argument.target().map(|attr| attributes(attr, Mask::STATE | Mask::PATH_MTU | Mask::DEST_QPN))
        }
        "ibv_query_gid" => argument.target().map(|found: &ibv_gid| Gid::from(*found).to_string()),
        "ibv_get_async_event" => {
            argument.target().map(|event: &ibv_async_event| code::<AsyncEventType>(event.event_type))
        }
        // An older program's structure is shorter than ours, so only these fields may be touched.
        // SAFETY: the call has just written them.
        "ibv_query_port" | "ibv_query_port_ex" => argument.pointer::<ibv_port_attr>().map(|port| unsafe {
            let state = named(&["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"], (*port).state);
            format!(
                "{{{state} lid={} active_mtu={}}}",
                { (*port).lid },
                Mtu::from_code((*port).active_mtu).map_or(0, Mtu::bytes)
            )
        }),
        _ => by_type! { argument;
            id: *mut rdma_cm_id => format!("id={:p}", *id),
            cq: *mut ibv_cq => format!("cq={:p}", *cq),
            event: *mut rdma_cm_event => present(*event).map_or(String::new(), |event| {
                format!("{{{} status={} id={:p}}}", code::<CmEventType>(event.event), event.status, event.id)
            }),
        },
    };
    all.iter().filter_map(show).map(|text| format!(" {text}")).collect()
}
