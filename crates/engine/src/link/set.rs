//! The links of one device: which one a queue pair gets, and the endpoints that they share.

use std::sync::{Arc, Mutex, Weak};

use sys::Unpoisoned;
use verbs::{Attributes, Reach, Transport};

use super::datagram::Datagrams;
use super::shm::{Server, ShmLink};
use super::{Auditor, Link, Owners, QpInfo, capture, check, inject, iwarp, roce};
use crate::error::{Error, Result};
use crate::faults::Injector;
use crate::poll_owner::PollOwner;
use crate::process::Process;
use crate::report::report;
use crate::settings::LinkKind;

pub struct Links {
    pub process: Arc<Process>,
    pub injector: Arc<Injector>,
    pub owners: Weak<dyn Owners>,
    /// Present under `--check`.
    pub auditor: Option<Arc<Auditor>>,
    pub poll_owner: Arc<PollOwner>,
    pub server: Arc<Server>,
    /// Each is opened when it is first needed. The lock also orders changes to multicast attachments.
    pub(super) roce: Mutex<Option<Arc<roce::Endpoint>>>,
    iwarp: Mutex<Option<Arc<iwarp::Endpoint>>>,
}

impl Links {
    pub fn new(process: Arc<Process>, owners: Weak<dyn Owners>) -> Self {
        let injector = Arc::new(Injector::new(process.settings.faults.clone()));
        let auditor = crate::check::is_on().then(|| Arc::new(Auditor::new(owners.clone())));
        let (poll_owner, server, roce, iwarp) = Default::default();
        Self { process, injector, owners, auditor, poll_owner, server, roce, iwarp }
    }

    /// The link of a queue pair in RESET.
    pub fn unconnected(&self, qp: &QpInfo) -> Link {
        let mut link = Link::Unconnected;
        if self.injector.faults.touch_requests() {
            link = Link::Inject(Box::new(inject::Inject::new(link, &self.injector, qp)));
        }
        if let Some(auditor) = &self.auditor {
            link = Link::Check(Box::new(check::Check::new(link, auditor, qp, self.injector.rng(qp.qpn).fork())));
        }
        link
    }

    /// Points a link at the address in `attributes`. The wrappers of [`Self::unconnected`] stay.
    pub fn connect(&self, link: &mut Link, qp: &QpInfo, attributes: &Attributes) -> Result<()> {
        // An iWARP connection has its peer from the connection manager.
        if matches!(link.innermost(), Link::Iwarp(Some(_))) {
            return Ok(());
        }
        match link {
            Link::Check(wrapper) => self.connect(&mut wrapper.inner, qp, attributes),
            Link::Inject(wrapper) => self.connect(&mut wrapper.inner, qp, attributes),
            _ => self.open(qp, attributes).map(|opened| *link = opened),
        }
    }

    fn open(&self, qp: &QpInfo, attributes: &Attributes) -> Result<Link> {
        let (settings, is_datagram) = (&self.process.settings, qp.transport == Transport::Ud);
        if settings.link == LinkKind::Iwarp {
            return Ok(Link::Iwarp(None));
        }
        if !is_datagram && !settings.local_only && attributes.address.reach == Reach::OtherHost {
            let (port, address) = (self.process.port(attributes.port), &attributes.address);
            let ((source, scope), to) = (port.source_for_wire(address), address.attributes.destination);
            port.route(Some(source), to.ip(), scope).map_err(|error| Error::NoRoute(address.source, to, error))?;
        }
        let is_far = settings.always_wire || attributes.address.reach == Reach::OtherHost;
        // Without the wire, the shared-memory link fails requests to other hosts as an unplugged card would.
        let endpoint = match (is_far || is_datagram).then(|| self.open_roce()) {
            Some(Err(error)) if settings.always_wire => return Err(error),
            Some(Err(Error::LocalOnly)) if is_datagram => None,
            Some(Err(error)) => {
                report("wire", format_args!("QP {} reaches this host only: {error}", qp.qpn));
                None
            }
            opened => opened.transpose()?,
        };
        if let Some(endpoint) = endpoint.clone().filter(|_| !is_datagram) {
            return Ok(Link::Roce(Box::new(roce::Connection::open(endpoint, qp, attributes)?)));
        }
        // The tools see each request from start to end, so under them one goes through a ring only if it must.
        let shm = ShmLink::open(
            &self.server,
            qp,
            attributes,
            self.auditor.is_none() && !self.injector.faults.touch_requests(),
        );
        Ok(match shm.may_be_recorded(&self.process) {
            _ if is_datagram => capture::wrap(Link::Datagram(Box::new(Datagrams { shm, endpoint }))),
            true => capture::wrap(Link::Shm(shm)),
            false => Link::Shm(shm),
        })
    }

    pub fn roce(&self) -> Option<Arc<roce::Endpoint>> {
        self.roce.locked().clone()
    }

    pub fn open_roce(&self) -> Result<Arc<roce::Endpoint>> {
        match &mut *self.roce.locked() {
            Some(endpoint) => Ok(endpoint.clone()),
            None if self.process.settings.local_only || self.process.node.is_some() => Err(Error::LocalOnly),
            empty => Ok(empty.insert(roce::Endpoint::open(self)?).clone()),
        }
    }

    pub fn open_iwarp(&self) -> Result<Arc<iwarp::Endpoint>> {
        match &mut *self.iwarp.locked() {
            Some(endpoint) => Ok(endpoint.clone()),
            empty => Ok(empty.insert(iwarp::Endpoint::open(&self.poll_owner)?).clone()),
        }
    }

    /// Ends the endpoints and their thread. No queue pair may be left.
    pub fn close(&self) {
        self.iwarp.locked().take().inspect(|endpoint| endpoint.wait_for_closing());
        self.poll_owner.stop();
        self.roce.locked().take();
    }
}
