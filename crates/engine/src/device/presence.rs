//! The devices that this process has open, and the state of one that it may not have.

use std::sync::{Arc, Mutex, Weak};

use agent::DeviceStatus;
use sys::{PerProcess, Unpoisoned};

use super::Device;
use crate::error::Result;
use crate::process::Siblings;
use crate::settings::Settings;
use crate::status::Observer;

#[derive(Default)]
struct Open {
    devices: Vec<(Settings, Weak<Device>)>,
    /// A device that has been removed stays open, so that the process hears of its return.
    removed: Vec<Arc<Device>>,
    members: Siblings,
}

static OPEN: PerProcess<Mutex<Open>> = PerProcess::new();

impl Open {
    /// Settings with the same fabric, devices and faults share a device.
    fn find(&mut self, settings: &Settings) -> Option<Arc<Device>> {
        self.removed.retain(|device| device.is_removed());
        self.devices.retain(|(_, device)| device.strong_count() != 0);
        let suits = |(its, _): &&(Settings, _)| {
            (&its.fabric, its.device(), &its.faults) == (&settings.fabric, settings.device(), &settings.faults)
        };
        self.devices
            .iter()
            .filter(suits)
            .filter_map(|(_, device)| device.upgrade())
            .find(|device| device.agent.is_intact())
    }
}

impl Device {
    pub(super) fn open(settings: &Settings) -> Result<Arc<Self>> {
        let mut open = OPEN.get().locked();
        if let Some(device) = open.find(settings) {
            return Ok(device);
        }
        let device = Arc::new(sys::uncancellable(|| Self::join(settings, &open.members))?);
        open.devices.push((settings.clone(), Arc::downgrade(&device)));
        let mut members = open.members.locked();
        members.retain(|member| member.strong_count() != 0);
        members.push(Arc::downgrade(&device.tables.process));
        Ok(device)
    }

    pub(super) fn is_removed(&self) -> bool {
        self.tables.injected.outage.locked().is_removed
    }

    pub(super) fn keep_if_removed(self: Arc<Self>) {
        if self.tables.process.generation.is_current() && self.is_removed() {
            let removed = &mut OPEN.get().locked().removed;
            removed.retain(|other| !Arc::ptr_eq(other, &self));
            removed.push(self);
        }
    }
}

fn status(settings: &Settings, asks_agent: impl FnOnce(bool) -> bool) -> DeviceStatus {
    let open = OPEN.get().locked().find(settings);
    // A program that cannot reach the agent still sees a device, as one does where no agent runs.
    let ask = || Observer::new(&settings.fabric).and_then(|observer| observer.device(settings.name())).ok();
    let mut status = asks_agent(open.is_some()).then(ask).flatten().unwrap_or_default();
    match open {
        Some(device) => status.outage = *device.tables.injected.outage.locked(),
        None => _ = settings.faults.schedule.catch_up(&mut status.outage),
    }
    status
}

/// What faults have done to the device, and what the whole fabric has moved through it.
pub fn device_status(settings: &Settings) -> DeviceStatus {
    status(settings, |_| true)
}

/// False while a fault has removed the device.
pub fn is_present(settings: &Settings) -> bool {
    !status(settings, |is_open| !is_open && settings.fabric.may_have_removal()).outage.is_removed
}
