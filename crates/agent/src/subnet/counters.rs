//! A port's performance counters.

use std::ops::{Index, IndexMut};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wire::mad::Field;
use wire::mad::attributes::port_counters::*;

macro_rules! counters {
    ($($counter:ident $file:literal $label:literal $field:ident,)+) => {
        /// In the order of their bits in CounterSelect, and then in CounterSelect2.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Counter { $($counter,)+ }

        /// Each one's name under `/sys`, its name in `perfquery`, and its field of PortCounters.
        pub(super) const COUNTERS: &[(Counter, &str, &str, Field)] = &[$((Counter::$counter, $file, $label, $field),)+];
    };
}

counters! {
    SymbolErrors "symbol_error" "SymbolErrorCounter" SYMBOL_ERRORS,
    Recoveries "link_error_recovery" "LinkErrorRecoveryCounter" RECOVERIES,
    LinkDowned "link_downed" "LinkDownedCounter" LINK_DOWNED,
    ReceiveErrors "port_rcv_errors" "PortRcvErrors" RECEIVE_ERRORS,
    RemoteErrors "port_rcv_remote_physical_errors" "PortRcvRemotePhysicalErrors" REMOTE_ERRORS,
    RelayErrors "port_rcv_switch_relay_errors" "PortRcvSwitchRelayErrors" RELAY_ERRORS,
    SendDiscards "port_xmit_discards" "PortXmitDiscards" SEND_DISCARDS,
    SendConstraints "port_xmit_constraint_errors" "PortXmitConstraintErrors" SEND_CONSTRAINTS,
    ReceiveConstraints "port_rcv_constraint_errors" "PortRcvConstraintErrors" RECEIVE_CONSTRAINTS,
    IntegrityErrors "local_link_integrity_errors" "LocalLinkIntegrityErrors" INTEGRITY_ERRORS,
    Overruns "excessive_buffer_overrun_errors" "ExcessiveBufferOverrunErrors" OVERRUNS,
    Vl15Dropped "VL15_dropped" "VL15Dropped" VL15_DROPPED,
    SentWords "port_xmit_data" "PortXmitData" SENT_WORDS,
    ReceivedWords "port_rcv_data" "PortRcvData" RECEIVED_WORDS,
    SentPackets "port_xmit_packets" "PortXmitPkts" SENT_PACKETS,
    ReceivedPackets "port_rcv_packets" "PortRcvPkts" RECEIVED_PACKETS,
    SendWait "port_xmit_wait" "PortXmitWait" SEND_WAIT,
}

impl Counter {
    pub fn file_name(self) -> &'static str {
        COUNTERS[self as usize].1
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no counter: they are {all}", all = Vec::from_iter(COUNTERS.iter().map(|row| row.1)).join(", "))]
pub struct BadCounter(String);

impl FromStr for Counter {
    type Err = BadCounter;

    fn from_str(name: &str) -> Result<Self, BadCounter> {
        let found =
            COUNTERS.iter().find(|(_, file, label, _)| [file, label].iter().any(|it| it.eq_ignore_ascii_case(name)));
        found.map(|row| row.0).ok_or_else(|| BadCounter(name.into()))
    }
}

/// Each counts from its last reset.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PortCounters([u64; COUNTERS.len()]);

impl PortCounters {
    pub fn all(self) -> impl Iterator<Item = (Counter, u64)> {
        COUNTERS.iter().map(|row| row.0).zip(self.0)
    }
}

impl Index<Counter> for PortCounters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for PortCounters {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}
