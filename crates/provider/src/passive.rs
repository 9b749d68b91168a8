//! Passive endpoints and their connection requests. A passive endpoint belongs to no domain, so it has its own thread.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use engine::{EventFd, Settings, cm};
use wire::cm::{CmEventType, RejectReason};

use crate::connect::{ConnectData, bind, name_of};
use crate::domain::Shared;
use crate::{Domain, EndpointHandle, EndpointKind, Error, Event, EventQueue, Result, Terms, progress};

/// The domains that have accepted a passive endpoint's requests.
#[derive(Default)]
struct Acceptors(Mutex<Vec<Weak<Shared>>>);

impl Acceptors {
    fn list(&self) -> MutexGuard<'_, Vec<Weak<Shared>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Handles their waiting connection events. A peer may connect again as soon as it is connected, and its next
    /// `FI_CONNREQ` must not pass the `FI_CONNECTED` that a domain's own thread has yet to report.
    fn catch_up(&self) {
        let domains: Vec<_> = self.list().iter().filter_map(Weak::upgrade).collect();
        for domain in domains {
            let state = &mut *domain.state.lock();
            while state.device.implicit_region.is_some()
                && let Some(event) = state.device.cm.take()
            {
                state.handle_cm_event(event);
            }
        }
    }
}

/// A peer that wants to connect. Dropping it unanswered refuses it.
pub struct Request {
    id: Mutex<Option<cm::Id>>,
    /// The passive endpoint's attributes, with the addresses of the two ends filled in.
    pub terms: Terms,
    pub data: Vec<u8>,
    acceptors: Arc<Acceptors>,
}

impl Request {
    pub(crate) fn note_acceptor(&self, domain: &Domain) {
        let (mut list, domain) = (self.acceptors.list(), Arc::downgrade(&domain.0));
        list.retain(|known| known.strong_count() != 0 && !known.ptr_eq(&domain));
        list.push(domain);
    }

    pub(crate) fn take(&self) -> Result<cm::Id> {
        let id = self.id.lock().unwrap_or_else(PoisonError::into_inner).take();
        id.ok_or(Error::State("the request has been accepted or rejected already"))
    }

    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let (private_data, id) = (ConnectData::with_data(data), self.take()?);
        let outcome = id.reject(RejectReason::Consumer, &private_data);
        id.destroy();
        Ok(outcome?)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.take().into_iter().for_each(|id| id.destroy());
    }
}

struct Listener {
    source: SocketAddr,
    id: Option<cm::Id>,
    backlog: usize,
    /// `None` until an event queue is bound, and again once the endpoint is closed.
    events: Option<(Arc<EventQueue>, EndpointHandle)>,
}

pub struct PassiveEndpoint {
    settings: Settings,
    terms: Terms,
    channel: cm::Channel,
    closed: EventFd,
    /// Started by the first listen, under the listener's lock.
    thread: progress::Thread,
    listener: Mutex<Listener>,
    acceptors: Arc<Acceptors>,
}

impl PassiveEndpoint {
    pub fn new(terms: Terms) -> Result<Arc<Self>> {
        if terms.kind()? != EndpointKind::Connected {
            return Err(Error::rule("a passive endpoint needs the type FI_EP_MSG"));
        }
        let settings = Settings::from_environment()?;
        let source = terms.source_or_default(&settings);
        let listener = Mutex::new(Listener { source, id: None, backlog: 0, events: None });
        let (channel, closed, thread) = (engine::cm_channel(&settings)?, EventFd::new()?, progress::Thread::default());
        Ok(Arc::new(Self { settings, terms, channel, closed, thread, listener, acceptors: Arc::default() }))
    }

    fn listener(&self) -> MutexGuard<'_, Listener> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn id(&self, listener: &mut Listener) -> Result<cm::Id> {
        let id = listener.id.take().map_or_else(|| bind(&self.channel, listener.source), Ok)?;
        Ok(listener.id.insert(id).clone())
    }

    pub fn bind(&self, events: &Arc<EventQueue>, handle: EndpointHandle) -> Result<()> {
        match &mut self.listener().events {
            Some(_) => return Err(Error::rule("the endpoint has an event queue already")),
            unbound => *unbound = Some((events.clone(), handle)),
        }
        Ok(())
    }

    pub fn set_name(&self, name: SocketAddr) -> Result<()> {
        let mut listener = self.listener();
        if self.thread.has_started() {
            return Err(Error::State("the endpoint listens already"));
        }
        listener.id.take().into_iter().for_each(|id| id.destroy());
        listener.source = name;
        self.id(&mut listener).map(drop)
    }

    pub fn name(&self) -> Result<SocketAddr> {
        name_of(&self.id(&mut self.listener())?, &self.settings)
    }

    /// Gives up the reserved address, and the id that holds it.
    pub(crate) fn release(&self) -> Result<(SocketAddr, cm::Id)> {
        let mut listener = self.listener();
        if self.thread.has_started() {
            return Err(Error::State("the passive endpoint listens, so it cannot give up its address"));
        }
        let id = self.id(&mut listener)?;
        listener.id = None;
        Ok((listener.source, id))
    }

    pub fn set_backlog(&self, backlog: usize) {
        self.listener().backlog = backlog;
    }

    pub fn listen(self: &Arc<Self>) -> Result<()> {
        let listener = &mut *self.listener();
        listener.events.as_ref().ok_or(Error::NoEventQueue)?;
        if !self.thread.has_started() {
            self.id(listener)?.listen(listener.backlog)?;
            let endpoint = self.clone();
            self.thread.start(&[&self.closed, &self.channel.fd], move || endpoint.run_once())?;
        }
        Ok(())
    }

    /// Returns whether the endpoint is still open.
    fn run_once(&self) -> bool {
        let [_, has_cm_event] = progress::sleep([&self.closed, &self.channel.fd], None);
        let Some((events, handle)) = &self.listener().events else { return false };
        let event = has_cm_event.then(|| self.channel.take()).flatten();
        // Other events are ignored. If the peer withdraws a request, the program finds out when it answers.
        let Some(mut event) = event.filter(|event| event.kind == CmEventType::ConnectRequest) else { return true };
        event.settle(None);
        let (id, private_data) = (event.id.clone(), ConnectData::of(&event));
        drop(event);
        if let (Some(ConnectData::Data(data)), Ok(route)) = (private_data, id.route()) {
            let terms = Terms { source: route.source, destination: route.destination, ..self.terms };
            self.acceptors.catch_up();
            events.push(Ok(Event::Request(
                *handle,
                Arc::new(Request { id: Mutex::new(Some(id)), terms, data, acceptors: self.acceptors.clone() }),
            )));
        } else {
            id.destroy();
        }
        true
    }

    pub fn close(&self) {
        let mut listener = self.listener();
        listener.id.take().into_iter().for_each(|id| id.destroy());
        listener.events.take().into_iter().for_each(|(events, handle)| events.forget(handle));
        self.closed.add(1);
        drop(listener);
        self.thread.join();
    }
}
