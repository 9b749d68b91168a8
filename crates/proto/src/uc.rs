//! The unreliable connected transport: messages are cut and rejoined as on RC, and one that loses a packet is dropped.

use verbs::Operation;
use wire::roce::{Packet, Service};
use wire::{Mtu, Psn, Qpn};

use crate::message::{Assembly, NotAccepted, Route, Run, Target, Violation, Work};

#[derive(Debug)]
pub struct Sender {
    route: Route,
    psn: Psn,
    /// Packets of the present message that have gone.
    index: u32,
}

impl Sender {
    pub fn new(peer: Qpn, mtu: Mtu, psn: Psn) -> Self {
        Self { route: Route { service: Service::Uc, peer, mtu }, psn, index: 0 }
    }

    /// The next run of `work`, of `limit` packets at most but one at least. Pass the same request until
    /// [`Run::ends_message`], which completes it. `None` for an operation that UC does not carry.
    pub fn next_run(&mut self, work: &Work, limit: u32) -> Option<Run> {
        if !matches!(work.operation, Operation::Send(_) | Operation::Write(..)) {
            return None;
        }
        let run = Run::of_work(self.route, work, self.index, self.psn.get().into(), limit)?;
        self.psn = self.psn.plus(run.packets);
        self.index = if run.ends_message() { 0 } else { self.index + run.packets };
        Some(run)
    }
}

/// Why a packet, and with it its message, was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Dropped {
    #[error("the packet is not of the UC service")]
    OtherService,
    #[error("an earlier packet of the message was lost or dropped")]
    Incomplete,
    #[error("no receive was posted")]
    NoReceive,
    #[error(transparent)]
    Violation(Violation),
}

#[derive(Debug)]
pub struct Receiver {
    mtu: Mtu,
    /// Matters only inside a message: a first packet is taken with any PSN.
    expected: Psn,
    assembly: Assembly,
}

impl Receiver {
    pub fn new(mtu: Mtu) -> Self {
        Self { mtu, expected: Psn::default(), assembly: Assembly::default() }
    }

    pub fn handle_packet(&mut self, packet: &Packet, target: &mut impl Target) -> Result<(), Dropped> {
        let header = &packet.header;
        if header.service != Service::Uc {
            return Err(Dropped::OtherService);
        }
        if header.opcode.position().is_first() {
            self.assembly.abandon();
        } else if header.psn != self.expected || !self.assembly.is_midway() {
            self.assembly.abandon();
            return Err(Dropped::Incomplete);
        }
        self.expected = header.psn.plus(1);
        self.assembly.take(self.mtu, packet, target).map_err(|stop| {
            self.assembly.abandon();
            match stop {
                NotAccepted::NoReceive => Dropped::NoReceive,
                NotAccepted::Violation(violation) => Dropped::Violation(violation),
            }
        })
    }
}
