//! Multicast groups and their members.

use std::collections::{BTreeMap, BTreeSet};

use proto::query::Query;
use wire::mad::SaStatus;
use wire::mad::attributes::{DEFAULT_PKEY, FIRST_MULTICAST_LID};
use wire::mad::records::member::*;
use wire::mad::records::{EXACTLY, rate_speed};

use super::paths::PACKET_LIFETIME;
use super::{Records, port_with_gid};
use crate::subnet::graph::Subnet;
use crate::subnet::manager::route_group;
use crate::subnet::port::MTU_4096;
use crate::subnet::topology::End;
use crate::subnet::traps::Trap;

const RATE_100_GBPS: u128 = 16;
const MAX_GROUPS: u16 = 1024;
/// IP over InfiniBand's broadcast group, which programs take their parameters from. It always exists.
const BROADCAST: u128 = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff;
const BROADCAST_QKEY: u128 = 0xb1b;
/// The start of an MGID that the SA chooses.
const ASSIGNED: u128 = 0xff12_a01b_fe80 << 80;
/// The join states that can create a group: full member, and send-only full member.
const FULL: u128 = 0b1001;
/// Those that get its packets: full member, and non-member.
const RECEIVING: u128 = 0b0011;

struct Group {
    record: Vec<u8>,
    /// Join states, by port.
    members: BTreeMap<End, u128>,
}

impl Group {
    fn new(mgid: u128, mlid: u16, qkey: u128, pkey: u128) -> Self {
        let identity = [(MGID, mgid), (MLID, mlid.into()), (SCOPE, mgid >> 112 & 15)];
        let selectors = [MTU_SELECTOR, RATE_SELECTOR, LIFETIME_SELECTOR].map(|field| (field, EXACTLY));
        let link = [(MTU, MTU_4096), (RATE, RATE_100_GBPS), (LIFETIME, PACKET_LIFETIME)];
        let keys = [(QKEY, qkey), (PKEY, pkey)];
        Self { record: with(&[&identity[..], &selectors, &link, &keys].concat()), members: BTreeMap::new() }
    }

    fn record_of(&self, subnet: &Subnet, port: End, state: u128) -> Vec<u8> {
        let mut record = self.record.clone();
        PORT_GID.set(&mut record, subnet[port].address.gid_bits());
        JOIN_STATE.set(&mut record, state);
        record
    }

    fn suits(&self, query: Query<'_>) -> bool {
        query.without(&[MGID, PORT_GID, JOIN_STATE]).matches(&self.record)
    }
}

pub struct Groups {
    /// By MLID.
    all: BTreeMap<u16, Group>,
    /// The MLIDs whose routes are out of date, and the notices that are due.
    stale: BTreeSet<u16>,
    notices: Vec<Trap>,
}

impl Default for Groups {
    fn default() -> Self {
        let broadcast = Group::new(BROADCAST, FIRST_MULTICAST_LID, BROADCAST_QKEY, DEFAULT_PKEY.into());
        Self { all: [(FIRST_MULTICAST_LID, broadcast)].into(), stale: BTreeSet::new(), notices: Vec::new() }
    }
}

/// The join state that a request names. A port may change only its own membership.
fn membership(subnet: &Subnet, from: End, query: Query<'_>) -> Result<u128, SaStatus> {
    let (port, state) = query.get(PORT_GID).zip(query.get(JOIN_STATE)).ok_or(SaStatus::InsufficientComponents)?;
    match port_with_gid(subnet, port) {
        None => Err(SaStatus::RequestInvalid),
        Some(port) if port != from => Err(SaStatus::RequestDenied),
        Some(_) if state == 0 => Err(SaStatus::RequestInvalid),
        Some(_) => Ok(state),
    }
}

impl Groups {
    pub fn reroute_all(&mut self) {
        self.stale.extend(self.all.iter().filter(|(_, group)| !group.members.is_empty()).map(|(&mlid, _)| mlid));
    }

    /// Brings the switches' tables up to date, and returns the notices that are due.
    pub fn settle(&mut self, subnet: &mut Subnet) -> Vec<Trap> {
        for mlid in std::mem::take(&mut self.stale) {
            let members = self.all.get(&mlid).into_iter().flat_map(|group| &group.members);
            route_group(subnet, mlid, &Vec::from_iter(members.map(|(&end, state)| (end, state & RECEIVING != 0))));
        }
        std::mem::take(&mut self.notices)
    }

    pub fn lid_of(&self, mgid: u128) -> Option<u16> {
        self.all.iter().find(|(_, group)| MGID.get(&group.record) == mgid).map(|(&mlid, _)| mlid)
    }

    /// One record for each group, unless the query names a port or `lists_members`.
    pub fn find(&self, subnet: &Subnet, query: Query<'_>, lists_members: bool) -> Records {
        let of_group = |group: &Group| match lists_members && !group.members.is_empty() || query.has(&[PORT_GID]) {
            true => group.members.iter().map(|(&port, &state)| group.record_of(subnet, port, state)).collect(),
            false => vec![group.record.clone()],
        };
        self.all.values().flat_map(of_group).filter(|record| query.matches(record)).collect()
    }

    pub fn join(&mut self, subnet: &Subnet, from: End, query: Query<'_>) -> Result<Vec<u8>, SaStatus> {
        let (state, mgid) = (membership(subnet, from, query)?, query.get(MGID).unwrap_or(0));
        let known = self.lid_of(mgid);
        let pkey = known.map(|mlid| PKEY.get(&self.all[&mlid].record)).or(query.get(PKEY));
        if pkey.is_some_and(|pkey| subnet[from].index_of(pkey as u16).is_none()) {
            return Err(SaStatus::RequestInvalid);
        }
        let mlid = known.map_or_else(|| self.create(mgid, state, query), Ok)?;
        let group = self.all.get_mut(&mlid).filter(|group| group.suits(query)).ok_or(SaStatus::RequestInvalid)?;
        let state = *group.members.entry(from).and_modify(|held| *held |= state).or_insert(state);
        self.stale.insert(mlid);
        Ok(group.record_of(subnet, from, state))
    }

    fn create(&mut self, mgid: u128, state: u128, query: Query<'_>) -> Result<u16, SaStatus> {
        if !query.has(&[QKEY, PKEY, SL, FLOW_LABEL, TRAFFIC_CLASS]) {
            return Err(SaStatus::InsufficientComponents);
        } else if state & FULL == 0 || mgid != 0 && mgid >> 120 != 0xff {
            return Err(SaStatus::RequestInvalid);
        }
        let mut mlids = FIRST_MULTICAST_LID..FIRST_MULTICAST_LID + MAX_GROUPS;
        let mlid = mlids.find(|mlid| !self.all.contains_key(mlid)).ok_or(SaStatus::NoResources)?;
        let mgid = if mgid == 0 { ASSIGNED | u128::from(mlid) } else { mgid };
        let mut group = Group::new(mgid, mlid, QKEY.get(query.template), PKEY.get(query.template));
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
        self.all.insert(mlid, group);
        self.notices.push(Trap::GroupCreated(mgid));
        Ok(mlid)
    }

    /// A group ends with its last full member.
    pub fn leave(&mut self, subnet: &Subnet, from: End, query: Query<'_>) -> Result<Vec<u8>, SaStatus> {
        let state = membership(subnet, from, query)?;
        let mgid = query.get(MGID).ok_or(SaStatus::InsufficientComponents)?;
        let mlid = self.lid_of(mgid).ok_or(SaStatus::RequestInvalid)?;
        let group = self.all.get_mut(&mlid).ok_or(SaStatus::RequestInvalid)?;
        let held = group.members.get_mut(&from).filter(|held| **held & state != 0).ok_or(SaStatus::RequestInvalid)?;
        let left = *held & state;
        *held &= !state;
        group.members.retain(|_, held| *held != 0);
        let record = group.record_of(subnet, from, left);
        self.stale.insert(mlid);
        if mgid != BROADCAST && group.members.values().all(|held| held & FULL == 0) {
            self.all.remove(&mlid);
            self.notices.push(Trap::GroupDeleted(mgid));
        }
        Ok(record)
    }
}
