//! Scalable endpoints and shared contexts. Each is an [`Endpoint`] that plays only a part of the whole.
//!
//! A scalable endpoint holds the address and listens. Each of its transmit contexts makes its own connections, and names
//! in the handshake the receive context that is to accept. A shared receive context holds a matcher for other endpoints.

use crate::domain::State;
use crate::flags::*;
use crate::limits::MAX_CONTEXTS;
use crate::{Endpoint, EndpointKind, Error, Result, Terms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Whole,
    Scalable,
    Transmit,
    Receive,
    /// Transmit queues cost nothing while empty, so the endpoints that share one still queue on their own connections.
    SharedTransmit,
    SharedReceive,
}

impl Role {
    /// Removes the directions that this part does not serve.
    pub(crate) fn limit(self, caps: u64) -> u64 {
        match self {
            Self::Whole => caps,
            Self::Transmit => caps & !RECV,
            Self::Receive | Self::SharedReceive => caps & !(SEND | READ | WRITE),
            Self::Scalable | Self::SharedTransmit => caps & !(SEND | READ | WRITE | RECV),
        }
    }

    pub(crate) fn context_slots(self, terms: &Terms) -> Result<[Vec<Option<usize>>; 2]> {
        if self != Self::Scalable {
            return Ok(Default::default());
        } else if terms.kind()? == EndpointKind::Connected {
            return Err(Error::Unsupported("scalable endpoints of the type FI_EP_MSG"));
        }
        Error::room_for(
            "contexts of each kind in one endpoint",
            terms.contexts[0].max(terms.contexts[1]),
            MAX_CONTEXTS,
        )?;
        Ok(terms.contexts.map(|count| vec![None; count.max(1)]))
    }
}

impl Endpoint {
    /// Opens a transmit or a receive context of a scalable endpoint.
    pub fn open_context(&self, role: Role, index: usize, terms: &Terms) -> Result<Self> {
        let context = Self::new(&self.domain, terms, role, None)?;
        {
            let state = &mut *self.domain.lock();
            if let Some(free @ None) =
                state.endpoints[self.key].contexts[usize::from(role == Role::Receive)].get_mut(index)
            {
                *free = Some(context.key);
                state.endpoints[context.key].parent = Some(self.key);
                return Ok(context);
            }
        }
        context.close()?;
        Err(Error::rule("the endpoint has no context with that index, or it is open already"))
    }

    pub fn bind_shared(&self, shared: &Self) -> Result<()> {
        self.domain.check_same(&shared.domain)?;
        let state = &mut *self.domain.lock();
        let (role, endpoint) = (state.endpoints[shared.key].role, &mut state.endpoints[self.key]);
        endpoint.check_unenabled()?;
        match (endpoint.role, role) {
            (Role::Whole, Role::SharedTransmit) if endpoint.shared_transmit.is_none() => {
                endpoint.shared_transmit = Some(shared.key)
            }
            (Role::Whole, Role::SharedReceive) if endpoint.receiver == self.key => endpoint.receiver = shared.key,
            _ => return Err(Error::rule("an endpoint takes one shared context of each kind")),
        }
        state.endpoints[shared.key].sharers.push(self.key);
        Ok(())
    }
}

impl State {
    /// The endpoint that takes a connection to one of a listener's receive contexts.
    pub fn receive_context(&self, listener: usize, index: u16) -> Option<usize> {
        match &self.endpoints[listener] {
            endpoint if endpoint.role == Role::Scalable => *endpoint.contexts[1].get(usize::from(index))?,
            _ => (index == 0).then_some(listener),
        }
    }

    /// The endpoint whose queue reports on a receive that has no message. A shared context may have no queue itself.
    pub fn reporter(&self, key: usize) -> usize {
        let endpoint = &self.endpoints[key];
        endpoint.sharers.first().copied().filter(|_| endpoint.receive.queue.is_none()).unwrap_or(key)
    }

    pub fn check_no_dependents(&self, key: usize) -> Result<()> {
        let endpoint = &self.endpoints[key];
        Error::unused("shared context", endpoint.sharers.len(), "endpoints")?;
        Error::unused("scalable endpoint", endpoint.contexts.iter().flatten().flatten().count(), "contexts")
    }

    /// For an endpoint that is closing.
    pub fn leave_contexts(&mut self, key: usize) {
        self.matcher(key).forget_endpoint(key);
        let endpoint = &self.endpoints[key];
        for other in [endpoint.parent, endpoint.shared_transmit, Some(endpoint.receiver)].into_iter().flatten() {
            let other = &mut self.endpoints[other];
            other.sharers.retain(|&sharer| sharer != key);
            other.contexts.iter_mut().flatten().filter(|slot| **slot == Some(key)).for_each(|slot| *slot = None);
        }
    }
}
