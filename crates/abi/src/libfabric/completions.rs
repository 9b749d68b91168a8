//! Completion queues.

use std::time::Instant;

use provider::{CompletionQueue, Entry, Version};

use super::*;

pub struct OpenQueue {
    pub queue: CompletionQueue,
    format: u32,
    has_threshold: bool,
    version: Version,
}

objects! {
    fid_cq: "cq" => OpenQueue;
}

table! {
    CALLS: fi_ops_cq {
        read: fi_cq_read,
        readfrom: fi_cq_readfrom,
        readerr: fi_cq_readerr,
        sread: fi_cq_sread,
        sreadfrom: fi_cq_sreadfrom,
        signal: fi_cq_signal,
        strerror: fi_strerror,
    }
}

/// `sources` may be NULL.
#[inline(always)]
unsafe fn read(cq: &OpenQueue, buffer: *mut c_void, count: usize, sources: *mut u64) -> Result<isize, Error> {
    if buffer.is_null() && count != 0 {
        return Err(Error::Null("buf"));
    }
    let taken = cq.queue.read(count, |index, entry| {
        let Entry { context: op_context, flags, length: len, buffer: buf, data, tag, source, .. } = *entry;
        // SAFETY: the program says that there is room for `count` entries of the queue's format, and as many sources.
        unsafe {
            match cq.format {
                CQ_FORMAT_CONTEXT => buffer.cast::<fi_cq_entry>().add(index).write(fi_cq_entry { op_context }),
                CQ_FORMAT_MSG => {
                    buffer.cast::<fi_cq_msg_entry>().add(index).write(fi_cq_msg_entry { op_context, flags, len })
                }
                CQ_FORMAT_DATA => buffer.cast::<fi_cq_data_entry>().add(index).write(fi_cq_data_entry {
                    op_context,
                    flags,
                    len,
                    buf,
                    data,
                }),
                _ => buffer.cast::<fi_cq_tagged_entry>().add(index).write(fi_cq_tagged_entry {
                    op_context,
                    flags,
                    len,
                    buf,
                    data,
                    tag,
                }),
            }
            if !sources.is_null() {
                sources.add(index).write(source);
            }
        }
    });
    Ok(match taken {
        None => FAILURE_WAITS,
        Some(0) if count != 0 => NOTHING_YET,
        Some(taken) => taken as isize,
    })
}

/// With `FI_CQ_COND_THRESHOLD`, the condition is the threshold itself, cast to a pointer.
unsafe fn wait_and_read(
    cq: &OpenQueue,
    (buffer, count, sources): (*mut c_void, usize, *mut u64),
    condition: usize,
    timeout: c_int,
) -> Result<isize, Error> {
    let threshold = if cq.has_threshold { condition.min(count).max(1) } else { 1 };
    let start = Instant::now();
    loop {
        let is_ready =
            cq.queue.wait(threshold, timeout_of(timeout).map(|timeout| timeout.saturating_sub(start.elapsed())))?;
        match read(cq, buffer, count, sources)? {
            // Another thread has read the entries meanwhile.
            NOTHING_YET if is_ready => {}
            outcome => return Ok(outcome),
        }
    }
}

operations! {
    data_path;
    fn fi_cq_read(cq: *mut fid_cq, buffer: *mut c_void, count: usize) -> Count {
        read(inner(cq)?, buffer, count, std::ptr::null_mut())
    }

    fn fi_cq_readfrom(cq: *mut fid_cq, buffer: *mut c_void, count: usize, sources: *mut u64) -> Count {
        read(inner(cq)?, buffer, count, sources)
    }
}

operations! {
    control_path;
    fn fi_cq_open(domain: *mut fid_domain, attributes: *mut fi_cq_attr, cq: *mut *mut fid_cq, context: *mut c_void) -> Status {
        let (opened, attributes) = (inner(domain)?, output(attributes, "attr")?);
        provider::Error::only_flags(attributes.flags, AFFINITY)?;
        engine::Error::at_most("format", attributes.format, CQ_FORMAT_TAGGED, "enum fi_cq_format")?;
        if attributes.format == CQ_FORMAT_UNSPEC {
            attributes.format = CQ_FORMAT_CONTEXT;
        }
        open(cq, fid_cq { fid: header(CLASS_CQ, context), ops: CALLS }, || Ok(OpenQueue {
            queue: CompletionQueue::new(&opened.domain, attributes.size, attributes.wait_obj)?,
            format: attributes.format,
            has_threshold: attributes.wait_cond == CQ_COND_THRESHOLD,
            version: opened.fabric.version(),
        }))
    }

    fn fi_cq_readerr(cq: *mut fid_cq, entry: *mut fi_cq_err_entry, _flags: u64) -> Count {
        let (cq, to) = (inner(cq)?, output(entry, "buf")?);
        let Some(Entry { context, flags, length, buffer, data, tag, source, overflow, fault: Some(fault) }) = cq.queue.read_failure() else {
            return Ok(NOTHING_YET);
        };
        // No error entry has provider data, so a buffer that the program offers for it is left untouched.
        let err_data = if cq.version >= Version::new(1, 5) && to.err_data_size != 0 { to.err_data } else { std::ptr::null_mut() };
        (to.op_context, to.flags, to.len, to.buf, to.data, to.tag) = (context, flags, length, buffer, data, tag);
        (to.olen, to.err, to.prov_errno, to.err_data) = (overflow as usize, fault.errno(), fault as c_int, err_data);
        if cq.version >= Version::new(1, 5) {
            to.err_data_size = 0;
        }
        // The structure gained the source at its end.
        if cq.version >= Version::new(1, 20) {
            *output(entry.wrapping_add(1).cast(), "buf")? = source;
        }
        Ok(1)
    }

    fn fi_cq_sread(cq: *mut fid_cq, buffer: *mut c_void, count: usize, condition: usize, timeout: c_int) -> Count {
        wait_and_read(inner(cq)?, (buffer, count, std::ptr::null_mut()), condition, timeout)
    }

    fn fi_cq_sreadfrom(cq: *mut fid_cq, buffer: *mut c_void, count: usize, sources: *mut u64, condition: usize, timeout: c_int) -> Count {
        wait_and_read(inner(cq)?, (buffer, count, sources), condition, timeout)
    }

    fn fi_cq_signal(cq: *mut fid_cq) -> Status {
        Ok(inner(cq)?.queue.signal()?)
    }
}
