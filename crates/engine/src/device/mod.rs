//! A device: makes the tables and threads of one fabric's member, and ends them when its last user lets go.
//!
//! Only a [`Context`], an [`Adapter`], and the connection manager's channels and ids keep a device open. No object or
//! thread does, so it always closes on a thread of the program's.

mod context;
mod control;
mod faults;
mod network;
mod presence;
mod progress;
mod subnet;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use agent::subnet::{Calls, MadPort, SubnetError};
use agent::{Client, Credentials, Reservation};
pub use context::Context;
pub use presence::{device_status, is_present};
use progress::ProgressThread;
use sys::network::Watcher;
use sys::{JoinHandle, Segment, Unpoisoned};
use wire::AsyncEventType;

use crate::context_state::ContextState;
use crate::cq::CqTable;
use crate::error::{Error, Result};
use crate::events::EventSource;
use crate::link::Links;
use crate::mr::MrTable;
use crate::process::{Peer, Process, Siblings, own_memory_file};
use crate::qp::QpTable;
use crate::registry::Registry;
use crate::rq::SharedReceiveQueue;
use crate::settings::Settings;
use crate::{capture, cm};

struct Device {
    tables: Arc<Tables>,
    agent: Arc<Client>,
    progress: Option<ProgressThread>,
    control: Option<JoinHandle>,
}

/// All that a device has, which its threads work on.
struct Tables {
    process: Arc<Process>,
    keys: Arc<MrTable>,
    cqs: Arc<CqTable>,
    srqs: Arc<Registry<SharedReceiveQueue>>,
    qps: Arc<QpTable>,
    cm: Arc<cm::Manager>,
    contexts: Mutex<Vec<Weak<ContextState>>>,
    injected: faults::Injected,
}

impl Tables {
    /// Raises an event of the port or the device on every context. Its token is the port's number.
    fn raise(&self, event: AsyncEventType, port: u8) {
        for context in self.contexts.locked().iter().filter_map(Weak::upgrade) {
            let source = EventSource::new(&context.events);
            source.set_token(port.into());
            source.raise(event);
        }
    }

    fn add_context(&self, state: &Arc<ContextState>) {
        let mut contexts = self.contexts.locked();
        contexts.retain(|known| known.strong_count() != 0 && known.as_ptr() != Arc::as_ptr(state));
        contexts.push(Arc::downgrade(state));
    }

    fn new(process: Arc<Process>, watcher: Option<Arc<Watcher>>) -> Result<Self> {
        let limits = process.settings.limits;
        let pairs = Arc::new(Registry::new("queue pairs", limits.qp));
        let links = Arc::new(Links::new(process.clone(), Arc::downgrade(&pairs) as _));
        let cqs = CqTable {
            process: process.clone(),
            queues: Registry::new("completion queues", limits.cq),
            poll_owner: links.poll_owner.clone(),
            rings: links.server.clone(),
            deliveries: Default::default(),
            producers: Arc::downgrade(&pairs) as _,
            unpolled: Mutex::default(),
        };
        Ok(Self {
            keys: Arc::new(MrTable::new(process.clone(), links.auditor.clone().map(|auditor| auditor as _))),
            cqs: Arc::new(cqs),
            srqs: Arc::new(Registry::new("shared receive queues", limits.srq)),
            cm: Arc::new(cm::Manager::new(links.clone(), watcher.as_ref().map(Arc::downgrade).unwrap_or_default())?),
            qps: Arc::new(QpTable::new(pairs, links)),
            contexts: Mutex::default(),
            injected: faults::Injected::new(&process, process.agent()?.outage()),
            process,
        })
    }
}

impl Device {
    fn join(settings: &Settings, siblings: &Siblings) -> Result<Self> {
        settings.device().check_interfaces()?;
        let settings = &Settings { fabric: settings.fabric.of_present_user(), ..settings.clone() };
        let reservation = Reservation::new(&settings.fabric)?;
        let (arena, arena_file) =
            shm::Arena::create().map_err(Error::system("make shared memory (see ulimit -v and -f)"))?;
        let (counters, counters_file) =
            Segment::create("softfabric-tally").map_err(Error::system("make shared memory"))?;
        let capture = capture::own_file()?;
        let shared = capture.as_ref().map(|file| capture::share(file.try_clone()?)).transpose();
        let shared = shared.map_err(Error::system("open the capture file"))?;
        let own =
            Peer::own(reservation.id, arena, shared, settings).map(Arc::new).map_err(Error::system("map memory"))?;
        // The thread holds the sign of life, which must be up before any peer can look at it.
        let progress = ProgressThread::start(own.clone()).map_err(Error::system("start a thread"))?;
        let credentials = Credentials { arena: arena_file, memory: own_memory_file(), capture };
        let names = (settings.name().into(), settings.devices.iter().map(|it| (it.name.clone(), it.ports)).collect());
        let (agent, notices) = reservation.join(settings.launch.clone(), names, counters_file, credentials)?;
        let agent = Arc::new(agent);
        // It is opened before the port reads the network, so that no change falls between. A sandbox may refuse netlink.
        let watcher = Watcher::new().ok().map(Arc::new);
        let tables =
            Arc::new(Tables::new(Arc::new(Process::new(settings, own, counters, &agent, siblings)?), watcher.clone())?);
        progress.serve(tables.clone());
        let (its_tables, its_agent) = (tables.clone(), agent.clone());
        let control =
            sys::spawn_thread("softfabric-ctl", move || its_tables.serve_notices(&its_agent, notices, watcher));
        Ok(Self {
            tables,
            agent,
            progress: Some(progress),
            control: Some(control.map_err(Error::system("start a thread"))?),
        })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let (Tables { process, qps, cm, .. }, threads) = (&*self.tables, (self.progress.take(), self.control.take()));
        // A forked child has none of the threads, and may find any lock held.
        if !process.generation.is_current() {
            return std::mem::forget((threads, self.tables.clone(), self.agent.clone()));
        }
        // The program has closed our descriptors, so the threads that sleep on them cannot be woken.
        if !self.agent.is_intact() {
            sys::uncancellable(|| drop(threads.0));
            return std::mem::forget((threads.1, self.tables.clone(), self.agent.clone()));
        }
        sys::uncancellable(|| {
            cm.close();
            qps.links.close();
            drop(threads.0);
            self.agent.leave();
            threads.1.map(JoinHandle::join);
            qps.stop_timers();
            qps.links.server.close();
            process.retain_peers(|_| false);
        });
    }
}

/// Makes an event channel of the connection manager, whose ids use this one device.
pub fn cm_channel(settings: &Settings) -> Result<cm::Channel> {
    cm_channel_on(std::slice::from_ref(settings))
}

/// As [`cm_channel`], for ids that choose among these devices by their addresses.
pub fn cm_channel_on(settings: &[Settings]) -> Result<cm::Channel> {
    let devices = Arc::new(KeptOpen(settings.iter().map(Device::open).collect::<Result<_>>()?));
    if devices.0.iter().all(|device| device.is_removed()) {
        return Err(Error::DeviceRemoved(settings[0].name().into()));
    }
    cm::Channel::new(&Vec::from_iter(devices.0.iter().map(|device| &device.tables.cm)), devices.clone())
}

struct KeptOpen(Vec<Arc<Device>>);

impl Drop for KeptOpen {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Device::keep_if_removed);
    }
}

/// This process's adapter on an InfiniBand subnet, for management without a context.
pub struct Adapter {
    device: Arc<Device>,
}

impl Adapter {
    /// Fails unless the link is InfiniBand.
    pub fn open(settings: &Settings) -> Result<Self> {
        settings.node.as_ref().ok_or(SubnetError::NotAttached)?;
        Ok(Self { device: Device::open(settings)? })
    }

    /// False once the program has closed its descriptors.
    pub fn is_intact(&self) -> bool {
        self.device.agent.is_intact()
    }

    pub fn subnet(&self) -> Calls<'_> {
        self.device.agent.subnet()
    }

    /// The port works for as long as the adapter is open.
    pub fn open_for_mads(&self, port: u8) -> Result<MadPort> {
        Ok(MadPort::open(self.device.agent.clone(), port)?)
    }

    /// Makes the port a subnet manager's, for as long as the pipe that this returns has a reader.
    pub fn open_issm(&self, port: u8) -> Result<OwnedFd> {
        Ok(self.device.agent.open_issm(port)?)
    }
}

#[cfg(test)]
mod tests {
    use agent::Launch;

    use super::*;

    #[test]
    fn faults_belong_to_the_device_whose_settings_name_them() {
        let fabric = format!("faults-{}", std::process::id()).parse().unwrap();
        let sound = Settings { fabric, launch: Launch::Thread, ..Settings::from_environment().unwrap() };
        let faulty = Settings { faults: "ibv_alloc_pd@2=ENOMEM".parse().unwrap(), ..sound.clone() };
        let outcomes = |settings| {
            let context = Context::open(settings).unwrap();
            [(); 3].map(|()| context.injector().unwrap().call("ibv_alloc_pd").map_err(|error| error.errno))
        };
        assert_eq!(
            [outcomes(&sound), outcomes(&faulty), outcomes(&sound)],
            [[Ok(()); 3], [Ok(()), Err(12), Ok(())], [Ok(()); 3]]
        );
    }
}
