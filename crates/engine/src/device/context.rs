//! One opening of a device. Every other object belongs to a context, and ends when that closes or is dropped.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use agent::XrcOpening;
use rustix::event::epoll;
use sys::{Descriptor, Unpoisoned};
use verbs::limits::Capabilities;
use verbs::{Capacity, QpOptions, Transport};
use wire::Qpn;

use super::{Device, Tables};
use crate::context_state::ContextState;
use crate::cq::{Channel, CompletionQueue, CqOptions};
use crate::error::{Error, Result};
use crate::event_fd::EventFd;
use crate::events::{AsyncEvent, EventQueue};
use crate::faults::Injector;
use crate::mr::{DeviceMemory, Domain, XrcDomain};
use crate::port::Port;
use crate::process::Process;
use crate::qp::{QueuePair, Queues};
use crate::registry::{Quota, UseCount};
use crate::rq::SharedReceiveQueue;
use crate::settings::Settings;

pub struct Context {
    /// Absent once it is closed, and while it is suspended.
    device: Mutex<Option<Arc<Device>>>,
    /// These lie in private memory and need no lock, so a forked child may use them too.
    settings: Settings,
    ports: Vec<Arc<Port>>,
    may_be_suspended: AtomicBool,
    device_memory: Arc<Quota>,
    generation: sys::Generation,
    state: Arc<ContextState>,
    event_fd: Arc<EventFd>,
    inert: Descriptor,
}

impl Context {
    pub fn open(settings: &Settings) -> Result<Arc<Self>> {
        let inert = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(Descriptor::new)
            .map_err(Error::system("open a descriptor"))?;
        let (device, event_fd) = (Self::open_device(settings)?, Arc::new(EventFd::new()?));
        let state = Arc::new(ContextState {
            device: settings.name().into(),
            events: Arc::new(EventQueue::new(&event_fd)),
            has_failed: AtomicBool::new(false),
            is_probing: AtomicBool::new(false),
            objects: UseCount::default(),
        });
        device.tables.add_context(&state);
        let Process { settings, ports, generation, .. } = &*device.tables.process;
        let (settings, ports, generation) = (settings.clone(), ports.clone(), *generation);
        let device_memory = device.tables.keys.device_memory.clone();
        Ok(Arc::new(Self {
            device: Mutex::new(Some(device)),
            settings,
            ports,
            may_be_suspended: AtomicBool::new(false),
            device_memory,
            generation,
            state,
            event_fd,
            inert,
        }))
    }

    fn open_device(settings: &Settings) -> Result<Arc<Device>> {
        Some(Device::open(settings)?)
            .filter(|device| !device.is_removed())
            .ok_or_else(|| Error::DeviceRemoved(settings.name().into()))
    }

    /// Whether a fault has broken it for good.
    pub fn has_failed(&self) -> bool {
        self.state.has_failed.load(Relaxed)
    }

    /// Lets go of the device if no object belongs to the context. Its next use opens the device again. This is for a
    /// context that must stay valid though nobody will close it.
    pub fn suspend_if_unused(&self) {
        self.may_be_suspended.store(true, Relaxed);
        let unused = self.device.locked().take_if(|_| self.state.objects.get() == 0);
        unused.into_iter().for_each(Device::keep_if_removed);
    }

    /// As [`Self::with`], for an action that makes an object.
    fn make<T>(&self, action: impl FnOnce(&Tables) -> Result<T>) -> Result<T> {
        self.with(|tables| tables.process.reserve_for(0).and_then(|()| action(tables)))
    }

    fn with<T>(&self, action: impl FnOnce(&Tables) -> Result<T>) -> Result<T> {
        let outcome = match &mut *self.device.locked() {
            Some(device) => action(&device.tables),
            suspended => {
                let device = suspended.insert(Self::open_device(&self.settings)?);
                device.tables.add_context(&self.state);
                action(&device.tables)
            }
        };
        outcome
            .map_err(|error| if self.state.is_probing.load(Relaxed) { error } else { self.settings.blame_card(error) })
    }

    pub fn alloc_domain(&self) -> Result<Arc<Domain>> {
        self.make(|tables| Domain::new(&self.state, &tables.keys))
    }

    /// Without a file, the domain is this handle's alone.
    pub fn open_xrc_domain(&self, file: Option<BorrowedFd<'_>>, opening: XrcOpening) -> Result<Arc<XrcDomain>> {
        self.settings.require(self.settings.limits.capabilities.contains(Capabilities::XRC), "XRC")?;
        self.make(|tables| XrcDomain::open(&self.state, &tables.process, file, opening))
    }

    pub fn alloc_device_memory(&self, length: usize, log_alignment: u32) -> Result<Arc<DeviceMemory>> {
        self.settings.require(self.settings.limits.device_memory != 0, "device memory")?;
        DeviceMemory::new(&self.state, &self.device_memory, length, log_alignment)
            .map_err(|error| self.settings.blame_card(error))
    }

    pub fn create_channel(&self) -> Result<Arc<Channel>> {
        self.make(|tables| Channel::new(&self.state, &tables.cqs))
    }

    pub fn create_cq(&self, size: u32, options: CqOptions) -> Result<Arc<CompletionQueue>> {
        self.make(|tables| CompletionQueue::new(&self.state, &tables.cqs, size, options))
    }

    pub fn create_srq(
        &self,
        domain: &Arc<Domain>,
        max_wr: u32,
        max_sge: u32,
        xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
    ) -> Result<Arc<SharedReceiveQueue>> {
        self.state.check_owns(&domain.context, "protection domain")?;
        self.make(|tables| SharedReceiveQueue::new(&tables.srqs, &tables.cqs, domain, max_wr, max_sge, xrc))
    }

    pub fn create_qp(
        &self,
        transport: Transport,
        queues: Queues,
        capacity: Capacity,
        options: QpOptions,
    ) -> Result<Arc<QueuePair>> {
        self.with(|Tables { qps, cqs, keys, .. }| {
            qps.create((&self.state, cqs, keys), transport, queues, capacity, options)
        })
    }

    /// Finds an XRC receiver by its number, for a further handle on it. One of another process gets a stand-in.
    pub fn open_qp(&self, domain: &Arc<XrcDomain>, qpn: Qpn) -> Result<Arc<QueuePair>> {
        let queues = Queues { xrc_domain: Some(domain.clone()), ..Queues::default() };
        let stand_in = || self.create_qp(Transport::XrcReceive, queues, Capacity::default(), QpOptions::default());
        self.with(|tables| Ok(tables.qps.clone()))?.open(domain, qpn, stand_in)
    }

    /// The port with this number.
    pub fn port(&self, number: u32) -> Result<&Port> {
        let port = Port::among(&self.ports, number)?;
        if self.settings.node.is_some() && self.generation.is_current() {
            let process = self.device.locked().as_ref().map(|device| device.tables.process.clone());
            let _ = process.map(|process| process.follow_subnet());
        }
        // A context that has been suspended still has the port of its first device, which no thread keeps up to date.
        if self.may_be_suspended.load(Relaxed) && self.generation.is_current() {
            match &*self.device.locked() {
                Some(device) if Arc::ptr_eq(port, device.tables.process.port(port.number)) => {}
                Some(device) => port.copy_from(device.tables.process.port(port.number)),
                None if Arc::strong_count(port) == 1 => drop(port.refresh()),
                None => {}
            }
        }
        Ok(port)
    }

    /// The faults of its settings. Those on calls apply only where an interface asks [`Injector::call`].
    pub fn injector(&self) -> Result<Arc<Injector>> {
        self.with(|tables| Ok(tables.qps.links.injector.clone()))
    }

    /// Whether a fault has taken down the port with this number.
    pub fn is_port_down(&self, number: u8) -> bool {
        let device = self.device.locked().clone();
        device.map_or_else(
            || super::device_status(&self.settings).outage.is_port_down(number),
            |device| device.tables.process.arena.is_port_down(number),
        )
    }

    /// Stands where a kernel driver's descriptor would. It can be duplicated, but every command on it fails.
    pub fn command_descriptor(&self) -> BorrowedFd<'_> {
        self.inert.as_fd()
    }

    /// A forked child has none of its parent's shared memory, so it must use no object that it inherited.
    #[inline]
    pub fn generation(&self) -> sys::Generation {
        self.generation
    }

    /// Readable once for each event.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }

    /// Call it after each read of [`Self::event_descriptor`]. `None` if that event was withdrawn meanwhile.
    pub fn take_event(&self) -> Option<AsyncEvent> {
        self.state.events.take()
    }

    /// How many packets had a bad P_Key, and how many a bad Q_Key.
    pub fn violations(&self) -> (u32, u32) {
        let Some(device) = &*self.device.locked() else { return (0, 0) };
        let counters = &device.tables.process.arena.live.counters;
        (counters.bad_pkeys.load(Relaxed), counters.bad_qkeys.load(Relaxed))
    }

    /// Those with which this process joined the fabric.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Ends whatever the program left behind, so that no peer reaches it afterwards.
    pub fn close(&self) {
        let Some(device) = self.device.locked().take() else { return };
        let Tables { qps, srqs, keys, cqs, .. } = &*device.tables;
        let is_ours = |its: &Arc<ContextState>| Arc::ptr_eq(&self.state, its);
        qps.pairs.all().iter().filter(|qp| is_ours(&qp.context)).for_each(|qp| qp.release());
        srqs.all().iter().filter(|srq| is_ours(&srq.domain.context)).for_each(|srq| srq.release());
        keys.release_keys_of(&self.state);
        cqs.queues.all().iter().filter(|cq| is_ours(&cq.context)).for_each(|cq| cq.release());
        device.keep_if_removed();
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.generation().is_current() {
            self.close();
        }
    }
}
