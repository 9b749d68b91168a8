//! One opening of the device. Every other object belongs to a context, and ends when it closes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{Mode, OFlags};

use crate::device::Device;
use crate::events::EventQueue;
use crate::{AsyncEvent, Error, EventSource, Injector, Port, Result, Settings};

pub struct Context {
    pub(crate) device: &'static Device,
    pub(crate) events: Arc<EventQueue>,
    pub(crate) has_failed: AtomicBool,
    inert: OwnedFd,
}

impl Context {
    pub fn open(settings: &Settings) -> Result<Arc<Self>> {
        let inert = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map_err(Error::system("open a descriptor"))?;
        let (device, events) = (Device::open(settings)?, Arc::new(EventQueue::new()?));
        let context = Arc::new(Self { device, events, has_failed: AtomicBool::new(false), inert });
        let mut contexts = device.contexts.lock();
        contexts.retain(|known| known.strong_count() != 0);
        contexts.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// The faults of its settings. Those on calls strike only where an interface asks [`Injector::call`].
    pub fn injector(&self) -> &Injector {
        self.device.injector
    }

    pub fn is_port_down(&self) -> bool {
        self.device.is_port_down()
    }

    /// Raises an event of the port or the device. Its token is the port's number.
    pub(crate) fn raise(&self, kind: wire::AsyncEventType) {
        let source = EventSource::new(&self.events);
        source.set_token(Port::NUMBER.into());
        source.raise(kind);
    }

    pub(crate) fn check_works(&self) -> Result<()> {
        if self.has_failed.load(Relaxed) { Err(Error::DeviceFailed) } else { Ok(()) }
    }

    /// Stands where a kernel driver's descriptor would. It can be duplicated, but every command on it fails.
    pub fn command_descriptor(&self) -> BorrowedFd<'_> {
        self.inert.as_fd()
    }

    /// A forked child has none of its parent's shared memory, so it must use no object that it inherited.
    #[inline]
    pub fn generation(&self) -> sys::Generation {
        self.device.generation
    }

    /// Readable once for each event.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.events.bell.as_fd()
    }

    /// Call it after each read of [`Self::event_descriptor`]. `None` if that event was withdrawn meanwhile.
    pub fn take_event(&self) -> Option<AsyncEvent> {
        self.events.take()
    }

    /// How many packets had a bad P_Key, and how many a bad Q_Key.
    pub fn violations(&self) -> (u32, u32) {
        let counters = &self.device.arena().live.counters;
        (counters.bad_pkeys.load(Relaxed), counters.bad_qkeys.load(Relaxed))
    }

    /// Those with which this process joined the fabric.
    pub fn settings(&self) -> &Settings {
        &self.device.settings
    }

    /// Present on InfiniBand.
    pub fn node(&self) -> Option<&'static crate::Node> {
        self.device.node.as_ref()
    }

    pub(crate) fn check_owns(&self, other: &Self, what: &'static str) -> Result<()> {
        self.check_works()?;
        if std::ptr::eq(self, other) { Ok(()) } else { Err(Error::OtherContext(what)) }
    }

    /// Ends whatever the program left behind, so that no peer reaches it afterwards.
    pub fn close(&self) {
        let (device, is_ours) = (self.device, |context: &Self| std::ptr::eq(self, context));
        device.qps.all().iter().filter(|qp| is_ours(&qp.context)).for_each(|qp| qp.dismantle());
        device.srqs.all().iter().filter(|srq| is_ours(&srq.domain.context)).for_each(|srq| srq.dismantle());
        device.release_keys_of(self);
        device.cqs.all().iter().filter(|cq| is_ours(&cq.context)).for_each(|cq| cq.dismantle());
    }
}
