//! The handles on an XRC receiver, which any process of its domain may open. It lasts until the last is closed.
//!
//! It stays in the process that made it. A handle in another process is a stand-in queue pair that never leaves RESET, and
//! whose calls go to the control thread of that owner.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use agent::{Command, Monitor};
use serde::{Deserialize, Serialize};
use shm::{ProcessId, process_of, slot_of};
use sys::Unpoisoned;
use verbs::{Attributes, Modification, QpState};
use wire::Qpn;

use super::{QpTable, QueuePair};
use crate::error::{Error, Result};
use crate::mr::XrcDomain;
use crate::process::{Peer, Process};
use crate::registry::UseCount;

/// For an owner that is stopped.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Handles {
    /// The tokens of this process's handles, beyond the one that events name.
    further: Vec<usize>,
    /// The process behind each of the others.
    elsewhere: Vec<ProcessId>,
    /// This process has closed all of its own.
    is_orphan: bool,
    /// Present in a stand-in.
    origin: Option<Origin>,
}

/// The queue pair that a stand-in stands for.
#[derive(Clone)]
struct Origin {
    owner: Arc<Peer>,
    qpn: Qpn,
    domain: u64,
}

#[derive(Serialize, Deserialize)]
enum Call {
    Open,
    Close,
    Query,
    Modify(Modification),
}

#[derive(Serialize, Deserialize)]
struct Request {
    caller: u32,
    qpn: Qpn,
    domain: u64,
    call: Call,
}

/// The attributes after the call, or its errno and sentence.
type Reply = Result<Attributes, (i32, String)>;

fn not_a_receiver(qpn: Qpn) -> Error {
    Error::invalid("qp_num", qpn.get(), "an XRC receiver of that domain")
}

impl Origin {
    fn exists(&self) -> bool {
        let is_it = |record: &shm::QpRecord| {
            record.state().is_some() && record.xrc_domain.load(std::sync::atomic::Ordering::Relaxed) == self.domain
        };
        self.owner.is_alive() && self.owner.arena.qp_record(slot_of(self.qpn)).is_some_and(is_it)
    }

    fn ask(&self, process: &Process, call: Call) -> Result<Attributes> {
        if !self.exists() {
            return Err(Error::Rule("the queue pair has ended with the process that made it"));
        }
        let request = Request { caller: process.id.bits(), qpn: self.qpn, domain: self.domain, call };
        let monitor = Monitor::connect(&process.settings.fabric)?.ok_or(agent::JoinError::NoAnswer)?;
        let exchange = || -> io::Result<Reply> {
            let request = postcard::to_allocvec(&request).map_err(io::Error::other)?;
            let mut stream = monitor.command_with(self.owner.id.number(), Command::SharedQp, &request)?;
            let mut reply = Vec::new();
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.read_to_end(&mut reply)?;
            postcard::from_bytes(&reply).map_err(io::Error::other)
        };
        let reply = exchange().map_err(Error::system("reach the process that made the queue pair"))?;
        reply.map_err(|(errno, text)| Error::FromOwner { pid: self.owner.pid, errno, text })
    }
}

impl QpTable {
    fn receiver(&self, domain: u64, qpn: Qpn) -> Result<Arc<QueuePair>> {
        let is_its = |qp: &Arc<QueuePair>| {
            qp.queues.xrc_domain.as_ref().is_some_and(|its| its.identity == domain) && qp.origin().is_none()
        };
        self.pairs.by_number(qpn).filter(is_its).ok_or(not_a_receiver(qpn))
    }

    /// Give the result its token with [`QueuePair::add_handle`].
    pub fn open(
        &self,
        domain: &XrcDomain,
        qpn: Qpn,
        make_stand_in: impl FnOnce() -> Result<Arc<QueuePair>>,
    ) -> Result<Arc<QueuePair>> {
        let process = &self.links.process;
        let owner = process.peer(process_of(qpn)).ok_or(not_a_receiver(qpn))?;
        if owner.is_own() {
            return self.receiver(domain.identity, qpn);
        }
        let origin = Some(Origin { owner, qpn, domain: domain.identity }).filter(Origin::exists);
        let (origin, stand_in) = (origin.ok_or(not_a_receiver(qpn))?, make_stand_in()?);
        origin.ask(process, Call::Open).inspect_err(|_| stand_in.release())?;
        stand_in.handles.locked().origin = Some(origin);
        Ok(stand_in)
    }

    /// Answers one call of another process.
    pub(crate) fn serve_handle(&self, mut stream: UnixStream) {
        let mut request = Vec::new();
        let Ok(Ok(Request { caller, qpn, domain, call })) =
            stream.read_to_end(&mut request).map(|_| postcard::from_bytes(&request))
        else {
            return;
        };
        let outcome = self.receiver(domain, qpn).and_then(|qp| qp.serve(ProcessId::from_bits(caller), call));
        let reply: Reply = outcome.map_err(|error| (error.errno(), error.to_string()));
        // The stream is shut, as a child forked meanwhile would hold it open.
        let _ = stream.write_all(&postcard::to_allocvec(&reply).unwrap_or_default());
        let _ = stream.shutdown(Shutdown::Both);
    }

    pub(crate) fn drop_handles(&self, has_ended: impl Fn(ProcessId) -> bool) {
        for qp in self.pairs.all().iter().filter(|qp| qp.queues.xrc_domain.is_some()) {
            qp.close_elsewhere(|holders| holders.retain(|&holder| !has_ended(holder)));
        }
    }
}

impl QueuePair {
    fn origin(&self) -> Option<Origin> {
        self.queues.xrc_domain.as_ref().and_then(|_| self.handles.locked().origin.clone())
    }

    /// As [`Self::query`], but a stand-in asks the queue pair that it stands for.
    pub fn query_through_handle(&self) -> Result<Attributes> {
        self.origin().map_or_else(|| Ok(self.query()), |origin| origin.ask(&self.info.process, Call::Query))
    }

    /// As [`Self::modify`], likewise.
    pub fn modify_through_handle(&self, change: &Modification) -> Result<QpState> {
        match self.origin() {
            Some(origin) => Ok(origin.ask(&self.info.process, Call::Modify(*change))?.state),
            None => self.modify(change),
        }
    }

    fn serve(&self, caller: ProcessId, call: Call) -> Result<Attributes> {
        match call {
            Call::Open => self.handles.locked().elsewhere.push(caller),
            Call::Close => {
                self.close_elsewhere(|holders| {
                    holders.iter().position(|&holder| holder == caller).map(|index| holders.swap_remove(index));
                });
                return Ok(Attributes::default());
            }
            Call::Query => {}
            Call::Modify(change) => _ = self.modify(&change)?,
        }
        Ok(self.query())
    }

    fn close_elsewhere(&self, close: impl FnOnce(&mut Vec<ProcessId>)) {
        let mut handles = self.handles.locked();
        close(&mut handles.elsewhere);
        if handles.is_orphan && handles.elsewhere.is_empty() {
            drop(handles);
            self.release();
        }
    }

    /// Events name the oldest handle.
    pub fn add_handle(&self, token: usize) {
        let mut handles = self.handles.locked();
        if std::mem::take(&mut handles.is_orphan) {
            self.queues.users().for_each(UseCount::enter);
        } else if handles.origin.is_none() {
            return handles.further.push(token);
        }
        self.events.set_token(token);
        self.events.set_muted(false);
    }

    pub fn close_handle(&self, token: usize) -> Result<()> {
        let mut handles = self.handles.locked();
        if let Some(index) = handles.further.iter().position(|&known| known == token) {
            handles.further.remove(index);
            return Ok(());
        } else if !handles.further.is_empty() {
            self.events.set_token(handles.further.remove(0));
        } else if !handles.elsewhere.is_empty() {
            // The program may now close the domain.
            handles.is_orphan = true;
            self.queues.users().for_each(UseCount::leave);
            self.events.set_muted(true);
        } else {
            drop(handles);
            return self.destroy();
        }
        drop(handles);
        self.events.retire("ibv_destroy_qp");
        Ok(())
    }

    /// For a queue pair that ends: lets go of what it uses, and of the queue pair that it stands for.
    pub(super) fn release_handles(&self) {
        let Handles { is_orphan, origin, .. } = std::mem::take(&mut *self.handles.locked());
        if !is_orphan {
            self.queues.users().for_each(UseCount::leave);
        }
        // If this fails, the owner has ended or will close the handle when it runs again.
        origin.map(|origin| origin.ask(&self.info.process, Call::Close));
    }
}
