//! Whether an address leads to a responder's port: on Ethernet by its GID, and on a subnet by its route and its partition.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use agent::subnet::pkeys_match;
use verbs::{Address, NoResponse, Reach};

use crate::link::QpInfo;
use crate::process::Route;
use crate::responder::Responder;

impl Route {
    #[inline(always)]
    pub(super) fn serves(&self, qp: &QpInfo, address: &Address) -> bool {
        (self.port, self.lid) == (qp.record.port(), address.lid) && self.is_current()
    }
}

/// The route to an address, which `known` keeps for the next request. `None` off a subnet.
#[inline(always)]
pub(super) fn follow<'a>(known: &'a mut Option<Arc<Route>>, qp: &QpInfo, address: &Address) -> Option<&'a Route> {
    if address.lid != 0 && !known.as_ref().is_some_and(|route| route.serves(qp, address)) {
        *known = qp.process.route(qp.record.port(), address.lid);
    }
    known.as_deref()
}

#[inline(always)]
pub(super) fn check(
    qp: &QpInfo,
    responder: &Responder<'_>,
    address: &Address,
    route: Option<&Route>,
) -> Result<(), NoResponse> {
    let (guid, to) = (responder.peer.arena.port_guid(responder.record), address.attributes.destination);
    match route {
        None if guid == 0 => return responder.check_gid(to),
        Some(route) if address.reach == Reach::Multicast => {
            route.members.binary_search(&guid).or(Err(NoResponse::NotJoined)).map(drop)?
        }
        Some(route) if route.to.guid == guid && route.stop.is_none() => {
            if address.attributes.is_global && to != route.to.gid() {
                return Err(NoResponse::Gid(to));
            } else if let Some(stop) = route.stop_on_way_back.filter(|_| qp.transport.is_reliable()) {
                return Err(NoResponse::NoRoute(stop));
            }
        }
        _ => return Err(why_elsewhere(qp, responder, address.lid, route)),
    }
    let (sent, expected) = (qp.record.pkey.load(Relaxed), responder.record.pkey.load(Relaxed));
    if pkeys_match(sent, expected) { Ok(()) } else { Err(NoResponse::Pkey { sent, expected }) }
}

/// A LID that is not the responder's is the program's mistake, wherever the packet ends.
#[cold]
fn why_elsewhere(qp: &QpInfo, responder: &Responder<'_>, sent: u16, route: Option<&Route>) -> NoResponse {
    let actual = qp.process.address_of(responder.peer.id.number(), responder.record.port());
    match route.zip(actual).filter(|(_, actual)| actual.lids().contains(&sent) || actual.lid == 0) {
        Some((route, _)) => {
            NoResponse::NoRoute(route.stop.unwrap_or("another port has the same LID, and gets its packets"))
        }
        None => NoResponse::Lid { sent, actual: actual.map_or(0, |address| address.lid) },
    }
}

/// Counts a packet with a wrong P_Key at the port that has dropped it.
#[cold]
pub(super) fn count_violation(qp: &QpInfo, responder: &Responder<'_>, pkey: u16) {
    responder.peer.arena.live.counters.bad_pkeys.fetch_add(1, Relaxed);
    if let Ok(agent) = qp.process.agent() {
        agent.note_violation(qp.record.port(), responder.peer.arena.port_guid(responder.record), pkey);
    }
}
