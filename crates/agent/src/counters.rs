//! A process's counts of its traffic. They lie in shared memory, so they can be read while it is stopped and after it
//! has been killed.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::subnet::{Flow, MAX_FLOWS};
use crate::{OwedAck, QP_SLOT_BITS};

sys::shared_structs! {
    pub struct SharedCounters {
        /// One more than the highest queue-pair slot that has been used.
        pub slots: AtomicU32,
        /// Requests for its status that the agent has sent and the process has not read.
        pub unread: AtomicU32,
        /// The counters of each queue-pair slot. They are not reset when a slot is reused, so that their sum never
        /// falls.
        pub per_qp: [QpCounters; 1 << QP_SLOT_BITS],
        /// The values that each slot's counters had when its present queue pair was created.
        pub at_creation: [QpCounters; 1 << QP_SLOT_BITS],
        /// These lie here because the agent can read this segment after the process has ended.
        pub owed_acks: [OwedAck; 1 << QP_SLOT_BITS],
        /// On a subnet, what it has sent on each of its routes.
        pub flows: [Flow; MAX_FLOWS],
    }

    /// Only the holder of the queue pair's lock writes it, so it needs no atomic addition.
    pub struct Count {
        value: AtomicU64,
    }
}

impl Count {
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        self.value.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.value.load(Relaxed)
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        sys::shared_structs! {
            #[repr(align(64))]
            pub struct QpCounters { $(pub $name: Count,)+ }
        }

        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Counters { $($(#[$doc])* pub $name: u64,)+ }

        impl QpCounters {
            pub fn read(&self) -> Counters {
                Counters { $($name: self.$name.get(),)+ }
            }

            pub fn set(&self, counters: Counters) {
                $(self.$name.value.store(counters.$name, Relaxed);)+
            }
        }

        impl Counters {
            /// Each with its name.
            pub fn all(self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name),)+]
            }
        }

        impl Add for Counters {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self { $($name: self.$name.saturating_add(other.$name),)+ }
            }
        }

        impl Sub for Counters {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self { $($name: self.$name.saturating_sub(other.$name),)+ }
            }
        }
    };
}

counters! {
    /// Sends, writes, reads and atomics that were posted here and succeeded.
    messages,
    /// What they moved, in either direction.
    bytes,
    /// The part of those that went over RoCE or iWARP.
    wire_messages,
    wire_bytes,
    /// What arrived over RoCE, as payload, or over iWARP, with its framing.
    wire_bytes_received,
    /// Requests that failed, and peers' requests that were refused. Flushes are not counted.
    errors,
    // The rest have the names and meanings that they have on a ConnectX.
    /// Messages that found no receive, and the RNR NAKs that came of those.
    out_of_buffer,
    rnr_nak_retry_err,
    /// Request packets that came ahead of the expected one, and those that came again.
    out_of_sequence,
    duplicate_request,
    /// NAKs for a packet out of sequence, and responses which showed that an earlier one was lost.
    packet_seq_err,
    implied_nak_seq_err,
    local_ack_timeout_err,
    /// Packets that came with a congestion mark, the CNPs that answered them, and the CNPs that came.
    np_ecn_marked_roce_packets,
    np_cnp_sent,
    rp_cnp_handled,
    rp_cnp_ignored,
    /// Requests that failed, in all and by their reason.
    req_cqe_error,
    req_remote_access_errors,
    req_remote_invalid_request,
    req_transport_retries_exceeded,
    req_rnr_retries_exceeded,
    /// Peers' requests that were refused for their key, and for a receive that was too short.
    resp_remote_access_errors,
    resp_local_length_error,
}

impl SharedCounters {
    pub fn used_slots(&self) -> usize {
        (self.slots.load(Relaxed) as usize).min(self.per_qp.len())
    }

    pub fn total(&self) -> Counters {
        self.per_qp[..self.used_slots()].iter().map(QpCounters::read).fold(Counters::default(), Add::add)
    }
}
