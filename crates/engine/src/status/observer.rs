//! The other side: asks a fabric's processes about themselves, and gives them orders.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use agent::{Fabric, Identity, JoinError, Order, Profile, Visitor};
use serde::de::DeserializeOwned;
use sys::Segment;

use super::{FabricStatus, Holdings, ProcessStatus};
use crate::Result;
use crate::arena::{Arena, process_of};

/// How long processes that are not stopped get to answer.
const PATIENCE: Duration = Duration::from_secs(3);
/// What one gets after others have used that up.
const LAST_CHANCE: Duration = Duration::from_millis(50);

/// What came of an order to one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    NoSuchQp,
    /// It will obey when it runs again.
    Pending,
}

/// A view of a fabric from outside. It keeps the agent alive.
pub struct Observer {
    fabric: Fabric,
    visitor: Option<Visitor>,
}

fn is_stopped(pid: u32) -> bool {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    matches!(stat.rsplit(|&byte| byte == b')').next(), Some([b' ', b'T' | b't', ..]))
}

/// `None` if the process does not answer.
fn ask<T: DeserializeOwned>(
    visitor: &Visitor,
    (number, pid): (usize, u32),
    order: Order,
    deadline: Instant,
) -> io::Result<Option<T>> {
    let (mut stream, mut answer) = (visitor.order(number, order)?, Vec::new());
    let left = if is_stopped(pid) {
        Duration::from_micros(1)
    } else {
        deadline.saturating_duration_since(Instant::now()).max(LAST_CHANCE)
    };
    stream.set_read_timeout(Some(left))?;
    Ok(stream.read_to_end(&mut answer).ok().and_then(|_| postcard::from_bytes(&answer).ok()))
}

impl Observer {
    pub fn new(fabric: &Fabric) -> Result<Self> {
        Ok(Self { fabric: fabric.clone(), visitor: Visitor::connect(fabric)? })
    }

    /// A fabric on which nothing runs has no processes, and counts of zero.
    pub fn status(&self) -> Result<FabricStatus> {
        let empty = FabricStatus { fabric: self.fabric.to_string(), ..FabricStatus::default() };
        let Some(visitor) = &self.visitor else { return Ok(empty) };
        let survey = || {
            let (census, deadline) = (visitor.census()?, Instant::now() + PATIENCE);
            let (mut processes, mut pids) = (Vec::new(), HashMap::new());
            for number in census.members.into_iter().map(usize::from) {
                let Some(Profile { identity: Identity { pid, name }, tally, arena }) = visitor.profile(number)? else {
                    continue;
                };
                let answer = ask(visitor, (number, pid), Order::Describe, deadline)?;
                let (answers, holdings) = match answer {
                    Some(holdings) => (true, holdings),
                    None => match Segment::<Arena>::open(arena.as_fd(), size_of::<Arena>())? {
                        arena if arena.published.life.is_alive() => (false, Holdings::published(&arena, &tally)),
                        _ => continue,
                    },
                };
                pids.insert(number, pid);
                processes.push(ProcessStatus { pid, name, answers, counters: tally.total(), holdings });
            }
            processes.sort_by_key(|process| process.pid);
            for qp in processes.iter_mut().flat_map(|process| &mut process.holdings.queue_pairs) {
                let is_here = |address: &String| {
                    address.parse::<std::net::IpAddr>().is_ok_and(|ip| crate::Port::get().is_local(ip.into()))
                };
                let peer = qp.peer_qpn.filter(|_| qp.peer_address.as_ref().is_none_or(is_here));
                qp.peer_pid = peer.and_then(|peer| pids.get(&process_of(wire::Qpn::new(peer))).copied());
            }
            // The processes were read after the census, and one that ended in between is in the census alone.
            let later = processes.iter().fold(census.past, |sum, process| sum + process.counters);
            io::Result::Ok(FabricStatus {
                totals: census.totals + (later - census.totals),
                ended_processes: census.ended,
                processes,
                ..empty
            })
        };
        Ok(survey().map_err(JoinError::from)?)
    }

    /// Whether this fabric holds the RoCE port.
    pub fn has_port(&self) -> Result<bool> {
        let census = self.visitor.as_ref().map(Visitor::census).transpose().map_err(JoinError::from)?;
        Ok(census.is_some_and(|census| census.has_port))
    }

    /// Gives a fault to every process that it concerns, or only to the one with this id.
    pub fn inject(&self, order: Order, only: Option<u32>) -> Result<Vec<(Identity, Outcome)>> {
        let Some(visitor) = &self.visitor else { return Ok(Vec::new()) };
        let deliver = || {
            if only.is_none() && matches!(order, Order::PortDown | Order::PortUp) {
                // If this fails the agent is gone, and the census is empty.
                let _ = visitor.set_port_down(order == Order::PortDown);
            }
            let (members, deadline) = (visitor.census()?.members, Instant::now() + PATIENCE);
            let is_concerned = |&number: &usize| !matches!(order, Order::FailQp(qpn) if process_of(qpn) != number);
            let mut outcomes = Vec::new();
            for number in members.into_iter().map(usize::from).filter(is_concerned) {
                let found = visitor.profile(number)?.map(|profile| profile.identity);
                let Some(identity) = found.filter(|found| only.is_none_or(|pid| pid == found.pid)) else { continue };
                let outcome = match ask(visitor, (number, identity.pid), order, deadline)? {
                    Some(true) => Outcome::Done,
                    Some(false) => Outcome::NoSuchQp,
                    None => Outcome::Pending,
                };
                outcomes.push((identity, outcome));
            }
            outcomes.sort_by_key(|(identity, _)| identity.pid);
            io::Result::Ok(outcomes)
        };
        Ok(deliver().map_err(JoinError::from)?)
    }
}
