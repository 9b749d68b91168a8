//! A queue pair's attributes, and a program's request to change them.

use std::time::Duration;

use wire::{Mtu, Psn, Qpn, ack_timeout};

use crate::{Access, Address, AddressAttributes, Mask, QpState};

/// `struct ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub send_wr: u32,
    pub receive_wr: u32,
    pub send_sge: u32,
    pub receive_sge: u32,
    pub inline: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct QpOptions {
    pub signal_all: bool,
    pub block_own_multicast: bool,
    /// Its `send_ops_flags`, if it was made with any.
    pub operations: Option<crate::opcodes::SendOps>,
}

/// The path that a connection on a subnet moves to when its own fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct AlternatePath {
    pub address: AddressAttributes,
    pub port: u8,
    pub pkey_index: u16,
    pub timeout: u8,
}

/// `struct ibv_qp_attr` with its mask, not yet checked. Only the fields that the mask names are read.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Modification {
    pub mask: Mask,
    pub state: u32,
    pub current_state: u32,
    pub notify_drained: bool,
    pub access: u32,
    pub pkey_index: u16,
    pub port: u8,
    pub qkey: u32,
    pub address: AddressAttributes,
    pub mtu: u32,
    pub migration_state: u32,
    pub alternate: AlternatePath,
    pub peer: u32,
    pub receive_psn: u32,
    pub send_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub initiator_depth: u8,
    pub responder_resources: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Attributes {
    pub state: QpState,
    /// In SQD, with requests from before still under way.
    pub draining: bool,
    pub port: u8,
    pub pkey_index: u8,
    pub access: Access,
    pub qkey: u32,
    pub address: Address,
    /// Its port is zero until one has been loaded.
    pub alternate: AlternatePath,
    /// It is ready to move to the alternate path.
    pub is_armed: bool,
    pub mtu: Mtu,
    pub peer: Qpn,
    pub receive_psn: Psn,
    /// Of the next request.
    pub send_psn: Psn,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub initiator_depth: u8,
    pub responder_resources: u8,
}

impl Default for Attributes {
    fn default() -> Self {
        Self::new(Mtu::Bytes256)
    }
}

impl Attributes {
    /// Those of a queue pair in RESET, on a port with this MTU.
    pub fn new(mtu: Mtu) -> Self {
        Self {
            state: QpState::Reset,
            draining: false,
            port: 1,
            access: Access::empty(),
            qkey: 0,
            address: Address::default(),
            pkey_index: 0,
            alternate: AlternatePath::default(),
            is_armed: false,
            mtu,
            peer: Qpn::new(0),
            receive_psn: Psn::new(0),
            send_psn: Psn::new(0),
            timeout: 0,
            retry_count: 0,
            rnr_retry: 0,
            min_rnr_timer: 0,
            initiator_depth: 0,
            responder_resources: 0,
        }
    }

    /// How long a request goes unanswered before it fails. `None` is for ever.
    pub fn retry_time(&self) -> Option<Duration> {
        Some(ack_timeout(self.timeout)? * (u32::from(self.retry_count) + 1))
    }

    /// As [`Self::retry_time`], for a peer that is known to have ended. A program may rightly leave its last request
    /// unanswered and exit, so that must not fail at once. But nothing is gained by waiting long.
    pub fn retry_time_for_ended_peer(&self) -> Duration {
        const LONGEST: Duration = Duration::from_secs(1);
        self.retry_time().map_or(LONGEST, |time| time.min(LONGEST))
    }

    /// The Q_Key that a datagram carries. One with the top bit set stands for the sender's own.
    pub fn qkey_for(&self, asked: u32) -> u32 {
        if asked & 1 << 31 != 0 { self.qkey } else { asked }
    }
}
