//! Carries out the faults of a port or of the whole device, whether `softfabric fault` or a schedule gives them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, Weak};
use std::time::{Duration, Instant};

use agent::{Command, Outage};
use sys::Unpoisoned;
use wire::{AsyncEventType, Code};

use super::Tables;
use crate::process::Process;
use crate::report::report;

pub struct Injected {
    /// Held while a fault is carried out.
    pub outage: Mutex<Outage>,
    /// By port, whether the subnet has last said that it is not active. Taken after `outage`.
    pub inactive: Mutex<Vec<bool>>,
    /// What the schedule has yet to do, soonest first. Absent if it never had anything.
    steps: Option<Mutex<Vec<(Instant, Command)>>>,
}

fn publish(process: &Process, outage: Outage) {
    process
        .arena
        .published
        .ports_down
        .store(if outage.is_removed { u32::MAX } else { outage.ports_down.into() }, SeqCst);
}

impl Injected {
    /// `outage` is what the fabric has done to the device.
    pub fn new(process: &Process, mut outage: Outage) -> Self {
        let steps = process.settings.faults.schedule.catch_up(&mut outage);
        publish(process, outage);
        let inactive = Mutex::new(process.ports.iter().map(|port| super::subnet::is_inactive(port)).collect());
        Self { outage: Mutex::new(outage), inactive, steps: (!steps.is_empty()).then(|| Mutex::new(steps)) }
    }
}

impl Tables {
    /// Returns how soon to come back.
    pub(super) fn follow_schedule(&self) -> Option<Duration> {
        let mut steps = self.injected.steps.as_ref()?.locked();
        loop {
            match steps.first()?.0.checked_duration_since(Instant::now()) {
                Some(left) => return Some(left),
                None => self.inject(steps.remove(0).1, "--fault"),
            }
        }
    }

    /// `cause` is for the line on stderr.
    pub(super) fn inject(&self, command: Command, cause: &str) {
        let (mut outage, name) = (self.injected.outage.locked(), self.process.settings.name());
        let before = *outage;
        outage.apply(command);
        publish(&self.process, *outage);
        let announce = |event: AsyncEventType, port: u8, what: &str| {
            report(event.name(), format_args!("{cause} has {what}"));
            // The subnet gives the events of a port whose link is not active.
            if port == 0 || !self.injected.inactive.locked()[usize::from(port - 1)] {
                self.raise(event, port);
            }
        };
        for number in self.process.ports.iter().map(|port| port.number).filter(|_| !outage.is_removed) {
            match [before, *outage].map(|outage| outage.is_port_down(number)) {
                [false, true] => {
                    self.qps.pairs.all().iter().filter(|qp| qp.port() == number).for_each(|qp| qp.lose_port());
                    announce(AsyncEventType::PortError, number, &format!("taken the port down ({name}:{number})"));
                }
                [true, false] => {
                    announce(AsyncEventType::PortActive, number, &format!("brought the port up ({name}:{number})"))
                }
                _ => {}
            }
        }
        if !before.is_removed && (outage.is_removed || command == Command::FailDevice) {
            // The contexts that are open now stay broken. One that is opened later works, as after a card's recovery.
            self.contexts
                .locked()
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|context| context.has_failed.store(true, SeqCst));
            self.qps.pairs.all().iter().for_each(|qp| _ = qp.fail_on_demand(None));
            let what = if outage.is_removed { "removed the device" } else { "made the device fail" };
            announce(AsyncEventType::DeviceFatal, 0, &format!("{what} ({name})"));
            self.cm.announce_removal();
        }
        self.process.wake_waiters();
        self.process.arena.live.doorbell.ring();
    }
}
