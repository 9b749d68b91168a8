//! Event queues, and the handles of connection requests.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use provider::{EndpointHandle, Event, EventQueue, Request, Version};

use super::domain::Fabric;
use super::*;

pub struct OpenEvents {
    pub queue: Arc<EventQueue>,
    fabric: Fabric,
    is_writable: bool,
    /// What the last failure's `err_data` points at.
    failure_data: Mutex<Vec<u8>>,
}

/// Its handle is freed by `fi_reject`, unless an endpoint has been opened with it: then with that endpoint.
pub struct OpenRequest {
    pub request: Arc<Request>,
    pub has_endpoint: AtomicBool,
}

objects! {
    fid_eq: "eq" => OpenEvents;
    fid: "handle" => OpenRequest;
}

table! {
    CALLS: fi_ops_eq { read: fi_eq_read, readerr: fi_eq_readerr, write: fi_eq_write, sread: fi_eq_sread, strerror: fi_strerror }
}

pub unsafe fn close_request(handle: *mut fid) -> Result<(), Error> {
    if inner(handle)?.has_endpoint.load(Relaxed) { Ok(()) } else { handle::close::<fid>(handle, |_| Ok(())) }
}

/// Returns the event's kind and length.
unsafe fn put_event(event: &Event, version: Version, buffer: *mut c_void, room: usize) -> Result<(u32, usize), Error> {
    const FIXED: usize = size_of::<fi_eq_cm_entry>();
    let (kind, &EndpointHandle(endpoint), data) = match event {
        Event::Written { bytes, .. } if room < bytes.len() => return Err(Error::Silent(ETOOSMALL)),
        Event::Written { kind, bytes } => return Ok((*kind, put_bytes(bytes, buffer, room)?)),
        Event::Inserted { .. } if room < size_of::<fi_eq_entry>() => return Err(Error::Silent(ETOOSMALL)),
        &Event::Inserted { vector, context, count } => {
            let entry = fi_eq_entry { fid: vector.0 as *mut fid, context: context as *mut c_void, data: count };
            crate::verbs::output_sized(buffer.cast(), size_of::<fi_eq_entry>(), entry, "buf")?;
            return Ok((AV_COMPLETE, size_of::<fi_eq_entry>()));
        }
        _ if room < FIXED => return Err(Error::Silent(ETOOSMALL)),
        Event::Request(endpoint, request) => (CONNREQ, endpoint, &request.data[..]),
        Event::Connected(endpoint, data) => (CONNECTED, endpoint, &data[..]),
        Event::Shutdown(endpoint) => (SHUTDOWN, endpoint, &[][..]),
    };
    let mut entry = fi_eq_cm_entry { fid: endpoint as *mut fid, ..Default::default() };
    input(buffer, "buf")?;
    if let Event::Request(_, request) = event {
        entry.info = info::describe(&request.terms, Some(version))?;
        let opened = OpenRequest { request: request.clone(), has_endpoint: AtomicBool::new(false) };
        output(entry.info, "info")?.handle = hand_out(header(CLASS_CONNREQ, std::ptr::null_mut()), opened);
    }
    // Programs read into arrays of bytes, which need not be aligned.
    crate::verbs::output_sized(buffer.cast(), FIXED, entry, "buf")?;
    Ok((kind, FIXED + put_bytes(data, buffer.wrapping_byte_add(FIXED), room - FIXED)?))
}

unsafe fn read(eq: &OpenEvents, kind: *mut u32, buffer: *mut c_void, room: usize, flags: u64) -> Result<isize, Error> {
    provider::Error::only_flags(flags, PEEK)?;
    let kind = output(kind, "event")?;
    let outcome = eq.queue.read(|oldest| {
        match oldest.as_ref().map(|event| put_event(event, eq.fabric.version(), buffer, room)) {
            Err(_) => (Ok(FAILURE_WAITS), false),
            Ok(Err(error)) => (Err(error), false),
            Ok(Ok((its_kind, length))) => {
                *kind = its_kind;
                (Ok(length as isize), flags & PEEK == 0)
            }
        }
    });
    outcome.unwrap_or(Ok(NOTHING_YET))
}

operations! {
    control_path;
    fn fi_eq_open(fabric: *mut fid_fabric, attributes: *const fi_eq_attr, eq: *mut *mut fid_eq, context: *mut c_void) -> Status {
        let (fabric, attributes) = (inner(fabric)?.clone(), input(attributes, "attr")?);
        provider::Error::only_flags(attributes.flags, WRITE | AFFINITY)?;
        open(eq, fid_eq { fid: header(CLASS_EQ, context), ops: CALLS }, || Ok(OpenEvents {
            queue: EventQueue::new(attributes.wait_obj)?,
            fabric,
            is_writable: attributes.flags & WRITE != 0,
            failure_data: Mutex::default(),
        }))
    }

    fn fi_eq_read(eq: *mut fid_eq, kind: *mut u32, buffer: *mut c_void, room: usize, flags: u64) -> Count {
        read(inner(eq)?, kind, buffer, room, flags)
    }

    fn fi_eq_sread(eq: *mut fid_eq, kind: *mut u32, buffer: *mut c_void, room: usize, timeout: c_int, flags: u64) -> Count {
        let (eq, start) = (inner(eq)?, Instant::now());
        while eq.queue.wait(timeout_of(timeout).map(|timeout| timeout.saturating_sub(start.elapsed())))? {
            match read(eq, kind, buffer, room, flags)? {
                // Another thread has read the event meanwhile.
                NOTHING_YET => {}
                outcome => return Ok(outcome),
            }
        }
        Ok(NOTHING_YET)
    }

    fn fi_eq_readerr(eq: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> Count {
        let (eq, to) = (inner(eq)?, output(entry, "buf")?);
        let Some(failure) = eq.queue.read_failure(flags & PEEK != 0) else { return Ok(NOTHING_YET) };
        to.fid = failure.endpoint.0 as *mut fid;
        (to.context, to.data) = match failure.insertion {
            Some((context, index)) => (context as *mut c_void, index),
            None => (input(to.fid, "fid")?.context, 0),
        };
        (to.err, to.prov_errno) = (failure.fault.errno(), failure.fault as c_int);
        if eq.fabric.version() >= Version::new(1, 5) && to.err_data_size != 0 {
            to.err_data_size = put_bytes(&failure.data, to.err_data, to.err_data_size)?;
        } else {
            let mut kept = eq.failure_data.lock().unwrap_or_else(PoisonError::into_inner);
            *kept = failure.data;
            to.err_data = if kept.is_empty() { std::ptr::null_mut() } else { kept.as_mut_ptr().cast() };
            to.err_data_size = kept.len();
        }
        Ok(size_of::<fi_eq_err_entry>() as isize)
    }

    fn fi_eq_write(eq: *mut fid_eq, kind: u32, buffer: *const u8, length: usize, _flags: u64) -> Count {
        if !inner(eq)?.is_writable {
            return Err(provider::Error::rule("the event queue was opened without FI_WRITE").into());
        }
        inner(eq)?.queue.write(kind, input_list(buffer, length, "buf")?)?;
        Ok(length as isize)
    }
}
