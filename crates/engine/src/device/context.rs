//! One opening of a device. Every other object belongs to a context, and ends when that closes or is dropped.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use agent::XrcOpening;
use rustix::event::epoll;
use sys::{Descriptor, Unpoisoned};
use verbs::{Capacity, QpOptions, Transport};
use wire::Qpn;

use super::{Device, Tables};
use crate::context_state::ContextState;
use crate::cq::{Channel, CompletionQueue, CqOptions};
use crate::error::{Error, Result};
use crate::event_fd::EventFd;
use crate::events::{AsyncEvent, EventQueue};
use crate::injector::Injector;
use crate::mr::{DeviceMemory, Domain, XrcDomain};
use crate::port::Port;
use crate::process::{Node, Process};
use crate::qp::{QueuePair, Queues};
use crate::registry::Quota;
use crate::rq::SharedReceiveQueue;
use crate::settings::Settings;

pub struct Context {
    /// Absent once it is closed, and while it is suspended.
    device: Mutex<Option<Arc<Device>>>,
    /// These lie in private memory and need no lock, so a forked child may use them too.
    settings: Settings,
    port: Arc<Port>,
    may_be_suspended: AtomicBool,
    node: Option<Node>,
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
        let (device, event_fd) = (Device::open(settings)?, Arc::new(EventFd::new()?));
        let state =
            Arc::new(ContextState { events: Arc::new(EventQueue::new(&event_fd)), has_failed: AtomicBool::new(false) });
        device.tables.add_context(&state);
        let Process { settings, port, node, generation, .. } = &*device.tables.process;
        let (settings, port, node, generation) = (settings.clone(), port.clone(), *node, *generation);
        let device_memory = device.tables.keys.device_memory.clone();
        Ok(Arc::new(Self {
            device: Mutex::new(Some(device)),
            settings,
            port,
            may_be_suspended: AtomicBool::new(false),
            node,
            device_memory,
            generation,
            state,
            event_fd,
            inert,
        }))
    }

    /// Lets go of the device if no object belongs to the context. Its next use opens the device again. This is for a
    /// context that must stay valid though nobody will close it.
    pub fn suspend_if_unused(&self) {
        self.may_be_suspended.store(true, Relaxed);
        self.device.locked().take_if(|device| {
            // The link's thread may still hold a queue pair that the program has destroyed.
            device.tables.qps.links.poll_owner.take_a_turn();
            Arc::strong_count(&self.state) == 1
        });
    }

    fn with<T>(&self, action: impl FnOnce(&Tables) -> Result<T>) -> Result<T> {
        match &mut *self.device.locked() {
            Some(device) => action(&device.tables),
            suspended => {
                let device = suspended.insert(Device::open(&self.settings)?);
                device.tables.add_context(&self.state);
                action(&device.tables)
            }
        }
    }

    pub fn alloc_domain(&self) -> Result<Arc<Domain>> {
        self.with(|tables| Domain::new(&self.state, &tables.keys))
    }

    /// Without a file, the domain is this handle's alone.
    pub fn open_xrc_domain(&self, file: Option<BorrowedFd<'_>>, opening: XrcOpening) -> Result<Arc<XrcDomain>> {
        self.with(|tables| XrcDomain::open(&self.state, &tables.process, file, opening))
    }

    pub fn alloc_device_memory(&self, length: usize, log_alignment: u32) -> Result<Arc<DeviceMemory>> {
        DeviceMemory::new(&self.state, &self.device_memory, length, log_alignment)
    }

    pub fn create_channel(&self) -> Result<Arc<Channel>> {
        self.with(|tables| Channel::new(&self.state, &tables.process))
    }

    pub fn create_cq(&self, size: u32, options: CqOptions) -> Result<Arc<CompletionQueue>> {
        self.with(|tables| CompletionQueue::new(&self.state, &tables.cqs, size, options))
    }

    pub fn create_srq(
        &self,
        domain: &Arc<Domain>,
        max_wr: u32,
        max_sge: u32,
        xrc: Option<(Arc<XrcDomain>, Arc<CompletionQueue>)>,
    ) -> Result<Arc<SharedReceiveQueue>> {
        self.state.check_owns(&domain.context, "protection domain")?;
        self.with(|tables| SharedReceiveQueue::new(&tables.srqs, &tables.cqs, domain, max_wr, max_sge, xrc))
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
        Port::check_number(number)?;
        // A context that has been suspended still has the port of its first device, which no thread keeps up to date.
        if self.may_be_suspended.load(Relaxed) && self.generation.is_current() {
            match &*self.device.locked() {
                Some(device) if Arc::ptr_eq(&self.port, &device.tables.process.port) => {}
                Some(device) => self.port.copy_from(&device.tables.process.port),
                None if Arc::strong_count(&self.port) == 1 => drop(self.port.refresh()),
                None => {}
            }
        }
        Ok(&self.port)
    }

    /// The faults of its settings. Those on calls apply only where an interface asks [`Injector::call`].
    pub fn injector(&self) -> Result<Arc<Injector>> {
        self.with(|tables| Ok(tables.qps.links.injector.clone()))
    }

    pub fn is_port_down(&self) -> bool {
        self.device.locked().as_ref().is_some_and(|device| device.tables.process.arena.is_port_down())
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

    /// Present on InfiniBand.
    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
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
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.generation().is_current() {
            self.close();
        }
    }
}
