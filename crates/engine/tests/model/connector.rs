//! Connects queue pairs through the connection manager, which is the only way on iWARP.

use std::net::Ipv4Addr;
use std::sync::Arc;

use softfabric_engine::cm::{Channel, Connectable, Id, Parameters};
use softfabric_engine::{Access, Port, QueuePair, Transport};
use wire::cm::{CmEventType, PortSpace};

use crate::Link;
use crate::calls::QpConfig;

pub struct Connector {
    channels: [Channel; 2],
    /// The listener comes first.
    ids: Vec<Id>,
}

/// Waits for an event of this kind and returns its id. It skips the disconnects of earlier connections.
pub fn next_event(channel: &Channel, kind: CmEventType, qp: Option<&dyn Connectable>) -> Id {
    loop {
        rustix::io::read(channel, &mut [0; 8]).unwrap();
        let mut event = channel.take().unwrap();
        event.settle(qp);
        if event.kind != CmEventType::Disconnected {
            assert_eq!(event.kind, kind);
            return event.id.clone();
        }
    }
}

impl Connector {
    /// Call it on the second side's host.
    pub fn new(link: &Link) -> Self {
        let far_host = Port::discover().gid(link.gid_indexes[1].into()).unwrap().gid.ip();
        let address = if link.hosts.is_empty() { Ipv4Addr::LOCALHOST.into() } else { far_host };
        let channels = link.settings.each_ref().map(|settings| softfabric_engine::cm_channel(settings).unwrap());
        let listener = Id::new(&channels[1], PortSpace::Tcp, Transport::Rc);
        listener.bind((address, 0).into()).and_then(|()| listener.listen(0)).unwrap();
        Self { channels, ids: vec![listener] }
    }

    /// The configuration that a queue pair has once the connection manager has set its attributes.
    pub fn config(config: QpConfig) -> QpConfig {
        QpConfig {
            waits_for_receives: false,
            access: Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            ..config
        }
    }

    /// Call it on the first side's host.
    pub fn connect(&mut self, active: &Arc<QueuePair>, passive: &Arc<QueuePair>) {
        let [near, far] = &self.channels;
        let client = Id::new(near, PortSpace::Tcp, Transport::Rc);
        client.resolve_address(None, self.ids[0].route().unwrap().source.unwrap()).unwrap();
        next_event(near, CmEventType::AddrResolved, None).resolve_route().unwrap();
        next_event(near, CmEventType::RouteResolved, None).connect(Parameters::generous(), Some(active)).unwrap();
        let server = next_event(far, CmEventType::ConnectRequest, None);
        server.accept(Parameters::generous(), Some(passive)).unwrap();
        next_event(far, CmEventType::Established, None);
        next_event(near, CmEventType::Established, Some(active));
        self.ids.extend([client, server]);
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.ids.iter().for_each(|id| id.destroy());
    }
}
