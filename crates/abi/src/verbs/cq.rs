//! Completion queues.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ctypes::*;
use engine::{Completion, CompletionQueue, CqOptions};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrNegativeErrno, OrNull, export, operations};

pub(crate) struct Cq {
    pub queue: Arc<CompletionQueue>,
    /// The completion between `ibv_start_poll` and `ibv_end_poll`.
    pub current: Section<Option<Completion>>,
}

objects! {
    ibv_cq, in ibv_cq_ex: "cq" => Cq;
}

/// `shape` gives the context, channel, size and user's context.
pub(crate) unsafe fn create_cq(shape: ibv_cq_ex, vector: u32, options: CqOptions) -> Result<*mut ibv_cq, Error> {
    engine::Error::at_most(
        "comp_vector",
        vector,
        inner(shape.context)?.settings().limits.completion_vectors - 1,
        "one less than num_comp_vectors",
    )?;
    let options =
        CqOptions { channel: optional(shape.channel)?.cloned(), is_audited: engine::check::is_on(), ..options };
    let queue = inner(shape.context)?.create_cq(count("cqe", shape.cqe)?, options)?;
    let cq = hand_out::<ibv_cq>(shape, Cq { queue: queue.clone(), current: Section::new(None) });
    queue.events.set_token(cq as usize);
    Ok(cq)
}

export! {
    "IBVERBS_1.1" fn ibv_create_cq(context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> OrNull<ibv_cq> {
        create_cq(ibv_cq_ex { context, channel, cq_context, cqe, ..Default::default() }, count("comp_vector", vector)?, CqOptions::default())
    }

    "IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> OrErrno {
        inner(cq)?.queue.resize(count("cqe", cqe)?)?;
        output(cq, "cq")?.cqe = cqe;
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> OrErrno {
        destroy(cq, |cq| cq.queue.destroy())
    }
}

operations! {
    data_path;
    fn ibv_poll_cq(cq: *mut ibv_cq, most: c_int, wc: *mut ibv_wc) -> OrNegativeErrno<c_int> {
        let entries = output_list(wc, count("num_entries", most)? as usize, "wc")?;
        Ok(inner(cq)?.queue.poll(entries.len(), |index, completion| entries[index] = completion.into())? as c_int)
    }
}
