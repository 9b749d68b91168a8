//! Multicast groups and their members.

use std::collections::BTreeMap;

use proto::query::Query;
use wire::mad::SaStatus;
use wire::mad::attributes::{DEFAULT_PKEY, FIRST_MULTICAST_LID};
use wire::mad::records::member::*;
use wire::mad::records::{EXACTLY, rate_speed};

use super::Records;
use super::paths::{PACKET_LIFETIME, RATE_100_GBPS};
use crate::subnet::sma::MTU_4096;
use crate::subnet::topology::Topology;

const MAX_GROUPS: u16 = 1024;
/// IP over InfiniBand's broadcast group, which programs take their parameters from. It always exists.
const BROADCAST: u128 = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff;
const BROADCAST_QKEY: u128 = 0xb1b;
/// The start of an MGID that the SA chooses.
const ASSIGNED: u128 = 0xff12_a01b_fe80 << 80;
/// The join states that can create a group: full member, and send-only full member.
const FULL: u128 = 0b1001;

struct Group {
    record: Vec<u8>,
    /// Join states, by port GID.
    members: BTreeMap<u128, u128>,
}

impl Group {
    fn new(mgid: u128, mlid: u16, qkey: u128) -> Self {
        let identity = [(MGID, mgid), (MLID, mlid.into()), (SCOPE, mgid >> 112 & 15)];
        let selectors = [MTU_SELECTOR, RATE_SELECTOR, LIFETIME_SELECTOR].map(|field| (field, EXACTLY));
        let link = [(MTU, MTU_4096), (RATE, RATE_100_GBPS), (LIFETIME, PACKET_LIFETIME)];
        let keys = [(QKEY, qkey), (PKEY, DEFAULT_PKEY.into())];
        Self { record: with(&[&identity[..], &selectors, &link, &keys].concat()), members: BTreeMap::new() }
    }

    fn record_of(&self, port: u128, state: u128) -> Vec<u8> {
        let mut record = self.record.clone();
        PORT_GID.set(&mut record, port);
        JOIN_STATE.set(&mut record, state);
        record
    }

    fn suits(&self, query: Query<'_>) -> bool {
        query.without(&[MGID, PORT_GID, JOIN_STATE]).matches(&self.record)
    }
}

/// By MLID.
pub struct Groups(BTreeMap<u16, Group>);

impl Default for Groups {
    fn default() -> Self {
        Self([(FIRST_MULTICAST_LID, Group::new(BROADCAST, FIRST_MULTICAST_LID, BROADCAST_QKEY))].into())
    }
}

/// The port and join state that a request names. A node may change only its own membership.
fn membership(topology: &Topology, from: u16, query: Query<'_>) -> Result<(u128, u128), SaStatus> {
    let (port, state) = query.get(PORT_GID).zip(query.get(JOIN_STATE)).ok_or(SaStatus::InsufficientComponents)?;
    match topology.lid_of(port) {
        None => Err(SaStatus::RequestInvalid),
        Some(lid) if lid != from => Err(SaStatus::RequestDenied),
        Some(_) if state == 0 => Err(SaStatus::RequestInvalid),
        Some(_) => Ok((port, state)),
    }
}

impl Groups {
    pub fn lid_of(&self, mgid: u128) -> Option<u16> {
        self.0.iter().find(|(_, group)| MGID.get(&group.record) == mgid).map(|(&mlid, _)| mlid)
    }

    /// One record for each group, unless the query names a port or `lists_members`.
    pub fn find(&self, query: Query<'_>, lists_members: bool) -> Records {
        let of_group = |group: &Group| match lists_members && !group.members.is_empty() || query.has(&[PORT_GID]) {
            true => group.members.iter().map(|(&port, &state)| group.record_of(port, state)).collect(),
            false => vec![group.record.clone()],
        };
        self.0.values().flat_map(of_group).filter(|record| query.matches(record)).collect()
    }

    pub fn join(&mut self, topology: &Topology, from: u16, query: Query<'_>) -> Result<Vec<u8>, SaStatus> {
        let ((port, state), mgid) = (membership(topology, from, query)?, query.get(MGID).unwrap_or(0));
        let mlid = self.lid_of(mgid).map_or_else(|| self.create(mgid, state, query), Ok)?;
        let group = self.0.get_mut(&mlid).filter(|group| group.suits(query)).ok_or(SaStatus::RequestInvalid)?;
        let state = *group.members.entry(port).and_modify(|held| *held |= state).or_insert(state);
        Ok(group.record_of(port, state))
    }

    fn create(&mut self, mgid: u128, state: u128, query: Query<'_>) -> Result<u16, SaStatus> {
        if !query.has(&[QKEY, PKEY, SL, FLOW_LABEL, TRAFFIC_CLASS]) {
            return Err(SaStatus::InsufficientComponents);
        } else if state & FULL == 0 || mgid != 0 && mgid >> 120 != 0xff {
            return Err(SaStatus::RequestInvalid);
        }
        let mut mlids = FIRST_MULTICAST_LID..FIRST_MULTICAST_LID + MAX_GROUPS;
        let mlid = mlids.find(|mlid| !self.0.contains_key(mlid)).ok_or(SaStatus::NoResources)?;
        let mgid = if mgid == 0 { ASSIGNED | u128::from(mlid) } else { mgid };
        let mut group = Group::new(mgid, mlid, QKEY.get(query.template));
        for field in [SL, FLOW_LABEL, TRAFFIC_CLASS, HOP_LIMIT] {
            field.set(&mut group.record, query.get(field).unwrap_or(0));
        }
        // The best that the links allow and the request accepts.
        let mut rates: Vec<_> = (2..64)
            .filter(|&rate| rate_speed(rate).is_some_and(|speed| Some(speed) <= rate_speed(RATE_100_GBPS)))
            .collect();
        rates.sort_by_key(|&rate| std::cmp::Reverse(rate_speed(rate)));
        let lifetimes = (PACKET_LIFETIME..64).chain((0..PACKET_LIFETIME).rev()).collect();
        let mtus = (1..=MTU_4096).rev().collect();
        for (selector, field, choices) in
            [(MTU_SELECTOR, MTU, mtus), (RATE_SELECTOR, RATE, rates), (LIFETIME_SELECTOR, LIFETIME, lifetimes)]
        {
            let alone = Query { mask: query.mask & (selector.mask | field.mask), ..query };
            let chosen = choices.into_iter().find(|&choice| alone.matches(&with(&[(field, choice)])));
            field.set(&mut group.record, chosen.ok_or(SaStatus::RequestInvalid)?);
        }
        if !group.suits(query) {
            return Err(SaStatus::RequestInvalid);
        }
        self.0.insert(mlid, group);
        Ok(mlid)
    }

    /// A group ends with its last full member.
    pub fn leave(&mut self, topology: &Topology, from: u16, query: Query<'_>) -> Result<Vec<u8>, SaStatus> {
        let (port, state) = membership(topology, from, query)?;
        let mgid = query.get(MGID).ok_or(SaStatus::InsufficientComponents)?;
        let mlid = self.lid_of(mgid).ok_or(SaStatus::RequestInvalid)?;
        let group = self.0.get_mut(&mlid).ok_or(SaStatus::RequestInvalid)?;
        let held = group.members.get_mut(&port).filter(|held| **held & state != 0).ok_or(SaStatus::RequestInvalid)?;
        let left = *held & state;
        *held &= !state;
        group.members.retain(|_, held| *held != 0);
        let record = group.record_of(port, left);
        if mgid != BROADCAST && group.members.values().all(|held| held & FULL == 0) {
            self.0.remove(&mlid);
        }
        Ok(record)
    }
}
