//! Finding and opening the device, its tables of operations, and its asynchronous events.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Arc, LazyLock};

use ctypes::*;
use engine::{Context, LinkKind, Port, Settings, limits};
use wire::{AsyncEventType, Code};

use super::*;
use crate::failure::Error;
use crate::guard::{OrMinusOne, OrNull, OrZero, Void, export, guard_uncancellable};

const NODE_CA: c_int = 1;
const NODE_RNIC: c_int = 4;
const TRANSPORT_IB: c_int = 0;
const TRANSPORT_IWARP: c_int = 1;

impl Object for ibv_context {
    const NAME: &'static str = "context";
    const OFFSET: usize = std::mem::offset_of!(verbs_context, context);
    type Whole = verbs_context;
    type Inner = Arc<Context>;
}

pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).filter(|_| index < N - 1).map_or(0, |&byte| byte as c_char))
}

/// They are never freed, so they outlive every list and context, and survive `fork`. With settings that are not valid
/// there is one, and opening it says what is wrong.
fn devices() -> impl Iterator<Item = *mut ibv_device> {
    fn describe((index, (name, link)): (usize, (&str, LinkKind))) -> usize {
        Box::into_raw(Box::new(ibv_device {
            node_type: if link == LinkKind::Iwarp { NODE_RNIC } else { NODE_CA },
            transport_type: if link == LinkKind::Iwarp { TRANSPORT_IWARP } else { TRANSPORT_IB },
            name: c_text(name),
            dev_name: c_text(&format!("uverbs{index}")),
            dev_path: c_text(&format!("/sys/class/infiniband_verbs/uverbs{index}")),
            ibdev_path: c_text(&format!("/sys/class/infiniband/{name}")),
            ..Default::default()
        })) as usize
    }
    static DEVICES: LazyLock<Vec<usize>> = LazyLock::new(|| match Settings::of_each_device() {
        Ok(all) => all.iter().map(|settings| (settings.name(), settings.link)).enumerate().map(describe).collect(),
        Err(_) => vec![describe((0, ("soft0", LinkKind::Roce)))],
    });
    DEVICES.iter().map(|&address| address as *mut ibv_device)
}

/// The device with this index.
pub(crate) fn device_at(index: usize) -> *mut ibv_device {
    devices().nth(index).unwrap_or_default()
}

/// The indexes of the devices that no fault has removed.
pub(crate) fn present_devices() -> Vec<usize> {
    let all = Settings::of_each_device().unwrap_or_default();
    (0..devices().count()).filter(|&index| all.get(index).is_none_or(engine::is_present)).collect()
}

unsafe fn index_of(device: *mut ibv_device) -> Result<usize, Error> {
    input(device, "device")?;
    Ok(devices()
        .position(|known| known == device)
        .ok_or(engine::Error::Rule("the device is not from ibv_get_device_list"))?)
}

unsafe fn settings_of(device: *mut ibv_device) -> Result<Settings, Error> {
    let settings = Settings::of_each_device()?.into_iter().nth(index_of(device)?);
    Ok(settings
        .ok_or(engine::Error::Rule("the variables that describe the devices have changed since they were listed"))?)
}

/// A list that ends with a null pointer, and that is freed without its length.
pub(crate) type List<T> = [*mut T; limits::MAX_DEVICES + 1];

pub(crate) unsafe fn hand_out_list<T>(items: &[*mut T], count: *mut c_int) -> *mut *mut T {
    output(count, "num_devices").into_iter().for_each(|count| *count = items.len() as c_int);
    Box::into_raw(Box::<List<T>>::new(std::array::from_fn(|index| items.get(index).copied().unwrap_or_default())))
        .cast()
}

fn operations(device: *mut ibv_device, context: &Context) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: Some(ibv_query_device),
        _compat_query_port: Some(ibv_query_port),
        alloc_mw: Some(ibv_alloc_mw),
        bind_mw: Some(ibv_bind_mw),
        dealloc_mw: Some(ibv_dealloc_mw),
        poll_cq: Some(ibv_poll_cq),
        req_notify_cq: Some(ibv_req_notify_cq),
        post_srq_recv: Some(ibv_post_srq_recv),
        post_send: Some(ibv_post_send),
        post_recv: Some(ibv_post_recv),
        ..Default::default()
    };
    let (num_comp_vectors, extended) =
        (context.settings().limits.completion_vectors as c_int, ptr::without_provenance_mut(usize::MAX));
    verbs_context {
        query_port: Some(ibv_query_port_ex),
        advise_mr: Some(ibv_advise_mr),
        alloc_null_mr: Some(ibv_alloc_null_mr),
        reg_dm_mr: Some(ibv_reg_dm_mr),
        alloc_dm: Some(ibv_alloc_dm),
        free_dm: Some(ibv_free_dm),
        alloc_parent_domain: Some(ibv_alloc_parent_domain),
        dealloc_td: Some(ibv_dealloc_td),
        alloc_td: Some(ibv_alloc_td),
        query_rt_values: Some(ibv_query_rt_values_ex),
        create_cq_ex: Some(super::cq_ex::ibv_create_cq_ex),
        query_device_ex: Some(ibv_query_device_ex),
        open_qp: Some(ibv_open_qp),
        create_qp_ex: Some(ibv_create_qp_ex),
        get_srq_num: Some(ibv_get_srq_num),
        create_srq_ex: Some(ibv_create_srq_ex),
        open_xrcd: Some(ibv_open_xrcd),
        close_xrcd: Some(ibv_close_xrcd),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops,
            cmd_fd: context.command_descriptor().as_raw_fd(),
            async_fd: context.event_descriptor().as_raw_fd(),
            num_comp_vectors,
            abi_compat: extended,
            ..Default::default()
        },
        ..Default::default()
    }
}

export! {
    "IBVERBS_1.1" fn ibv_get_device_list(num_devices: *mut c_int) -> OrNull<*mut ibv_device> {
        Ok(hand_out_list(&Vec::from_iter(present_devices().into_iter().map(device_at)), num_devices))
    }

    "IBVERBS_1.1" fn ibv_free_device_list(list: *mut *mut ibv_device) -> Void {
        if !list.is_null() {
            // SAFETY: it came from `ibv_get_device_list`.
            drop(unsafe { Box::from_raw(list.cast::<List<ibv_device>>()) });
        }
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_get_device_name(device: *mut ibv_device) -> OrNull<c_char> {
        Ok(input(device, "device")?.name.as_ptr().cast_mut())
    }

    "IBVERBS_1.1" fn ibv_get_device_guid(device: *mut ibv_device) -> OrZero<u64> {
        Ok(u64::from_ne_bytes(Port::new(&settings_of(device)?, Port::FIRST).guid))
    }

    "IBVERBS_1.9" fn ibv_get_device_index(device: *mut ibv_device) -> OrMinusOne<c_int> {
        Ok(index_of(device)? as c_int)
    }

    "IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> OrNull<ibv_context> {
        let context = Context::open(&settings_of(device)?)?;
        Ok(hand_out(operations(device, &context), context))
    }

    "IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> OrMinusOne {
        destroy(context, |context| {
            context.close();
            Ok(())
        })
    }

    "IBVERBS_1.1" fn ibv_ack_async_event(event: *mut ibv_async_event) -> Void {
        use AsyncEventType::*;
        let event = input(event, "event")?;
        // SAFETY: every member that is a handle is a pointer.
        let object = unsafe { event.element.wq };
        match AsyncEventType::from_number(event.event_type) {
            Some(CqError) => inner::<ibv_cq>(object.cast())?.queue.events.acknowledge(),
            Some(SrqError | SrqLimitReached) => inner::<ibv_srq>(object.cast())?.events.acknowledge(),
            Some(QpFatal | QpRequestError | QpAccessError | Established | SendQueueDrained | LastWqeReached) => {
                inner::<ibv_qp>(object.cast())?.pair.events.acknowledge();
            }
            _ => {}
        }
        Ok(())
    }
}

/// Reads `descriptor` once for each event, until `take` finds one. The read is where the thread may be cancelled.
pub(crate) fn await_event(
    call: &'static str,
    descriptor: impl Fn() -> Result<c_int, Error> + Copy,
    take: impl Fn() -> Result<bool, Error> + Copy,
) -> c_int {
    unsafe extern "C-unwind" {
        fn read(fd: c_int, buffer: *mut u64, count: usize) -> isize;
    }
    loop {
        let fd = guard_uncancellable::<OrMinusOne<c_int>>(call, descriptor);
        // SAFETY: the buffer holds the eight bytes. On failure errno is the read's own, such as EAGAIN or EINTR.
        if fd < 0 || unsafe { read(fd, &mut 0, 8) } < 0 {
            return -1;
        }
        match guard_uncancellable::<OrMinusOne<c_int>>(call, || take().map(|found| c_int::from(!found))) {
            1 => {}
            outcome => return outcome,
        }
    }
}

export! {
    cancellable;
    "IBVERBS_1.1" fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
        let descriptor = || output(event, "event").and(inner(context)).map(|context| context.event_descriptor().as_raw_fd());
        await_event("ibv_get_async_event", descriptor, || {
            let Some(taken) = inner(context)?.take_event() else { return Ok(false) };
            let element = ibv_async_event_element { wq: taken.token as *mut _ };
            *output(event, "event")? = ibv_async_event { element, event_type: taken.kind.number() };
            Ok(true)
        })
    }
}
