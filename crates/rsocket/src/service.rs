//! What the sockets of a process share: the device, an event channel, and the thread that serves it.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use engine::cm::{Channel, Event};
use engine::{Context, Domain, EventFd, LinkKind, Settings};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use sys::{Descriptor, JoinHandle, PerProcess, Unpoisoned};
use wire::cm::CmEventType;

use crate::Result;

/// The tokens of the thread's own two descriptors. Those of sockets follow.
const STOP: usize = 0;
const EVENTS: usize = 1;

/// A socket, as the thread sees it.
pub trait Served: Send + Sync {
    fn handle_event(&self, event: Event);
    /// The descriptor that it gave to [`Service::watch`] is readable.
    fn handle_input(&self);
}

/// It lasts as long as any socket.
pub struct Service {
    pub context: Arc<Context>,
    pub domain: Arc<Domain>,
    pub events: Channel,
    shared: Arc<Shared>,
    next_token: AtomicUsize,
    thread: Option<JoinHandle>,
}

struct Shared {
    epoll: Descriptor,
    stop: EventFd,
    sockets: Mutex<HashMap<usize, Weak<dyn Served>>>,
}

impl Service {
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();
        let mut current = CURRENT.get().locked();
        let service = current.upgrade().map_or_else(|| Self::start().map(Arc::new), Ok)?;
        *current = Arc::downgrade(&service);
        Ok(service)
    }

    fn start() -> Result<Self> {
        let settings = Settings::from_environment()?;
        let (context, events) = (Context::open(&settings)?, engine::cm_channel(&settings)?);
        events.fd.set_nonblocking()?;
        let epoll = Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let shared = Arc::new(Shared { epoll, stop: EventFd::new()?, sockets: Mutex::default() });
        let (domain, next_token) = (context.alloc_domain()?, AtomicUsize::new(EVENTS + 1));
        let mut service =
            Self { context, domain, events: events.clone(), shared: shared.clone(), next_token, thread: None };
        service.watch(shared.stop.as_fd(), STOP)?;
        service.watch(events.as_fd(), EVENTS)?;
        service.thread = Some(sys::spawn_thread("softfabric-rs", move || shared.serve(&events))?);
        Ok(service)
    }

    pub fn is_iwarp(&self) -> bool {
        self.context.settings().link == LinkKind::Iwarp
    }

    pub fn new_token(&self) -> usize {
        self.next_token.fetch_add(1, Relaxed)
    }

    pub fn add(&self, token: usize, socket: Weak<dyn Served>) {
        self.shared.sockets.locked().insert(token, socket);
    }

    pub fn remove(&self, token: usize) {
        self.shared.sockets.locked().remove(&token);
    }

    pub fn watch(&self, fd: BorrowedFd<'_>, token: usize) -> Result<()> {
        Ok(epoll::add(&self.shared.epoll, fd, EventData::new_u64(token as u64), EventFlags::IN)?)
    }
}

impl Shared {
    fn socket(&self, token: usize) -> Option<Arc<dyn Served>> {
        self.sockets.locked().get(&token)?.upgrade()
    }

    fn serve(&self, events: &Channel) {
        let mut space = [MaybeUninit::uninit(); 16];
        loop {
            let ready = match epoll::wait(&self.epoll, &mut space, None) {
                Ok((ready, _)) => ready,
                Err(Errno::INTR) => continue,
                Err(_) => return,
            };
            for token in ready.iter().map(|event| event.data.u64() as usize) {
                match token {
                    STOP => return,
                    EVENTS => self.dispatch(events),
                    _ => self.socket(token).into_iter().for_each(|socket| socket.handle_input()),
                }
            }
        }
    }

    fn dispatch(&self, events: &Channel) {
        while events.fd.try_read() {
            let Some(mut event) = events.take() else { continue };
            // A thread that closes the socket holds its lock, and waits for this.
            event.acknowledge_early();
            match self.socket(event.token) {
                Some(socket) => socket.handle_event(event),
                None if event.kind == CmEventType::ConnectRequest => event.id.destroy(),
                None => {}
            }
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.stop.add(1);
        // The thread itself may have held the last socket, and then it runs on.
        self.thread.take().filter(|_| !self.shared.stop.is_lost()).map(JoinHandle::join);
        // Every socket holds the service, so the domain is unused by now.
        let _ = self.domain.destroy();
    }
}
