//! Service records, which programs register for others to find.

use std::time::{Duration, Instant};

use proto::query::Query;
use wire::mad::SaStatus;
use wire::mad::attributes::DEFAULT_PKEY;
use wire::mad::records::service::{GID, KEY, LEASE, PKEY, SERVICE_ID};

use super::{Records, port_with_gid};
use crate::subnet::graph::Subnet;

const MAX_SERVICES: usize = 4096;
const FOR_EVER: u128 = u32::MAX as u128;

struct Service {
    /// Without its key, which no answer shows.
    record: Vec<u8>,
    key: u128,
    expires: Option<Instant>,
}

impl Service {
    fn admits(&self, query: Query<'_>) -> Result<(), SaStatus> {
        if self.key == 0 || query.get(KEY) == Some(self.key) { Ok(()) } else { Err(SaStatus::RequestDenied) }
    }
}

#[derive(Default)]
pub struct Services(Vec<Service>);

impl Services {
    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|service| service.expires.is_none_or(|expires| now < expires));
    }

    pub fn find(&self, now: Instant, query: Query<'_>) -> Records {
        let shown = |service: &Service| {
            let mut record = service.record.clone();
            LEASE.set(&mut record, service.expires.map_or(FOR_EVER, |end| (end - now).as_millis().div_ceil(1000)));
            record
        };
        let has_key = |service: &&Service| query.get(KEY).is_none_or(|key| key == service.key);
        self.0.iter().filter(has_key).map(shown).filter(|record| query.without(&[KEY]).matches(record)).collect()
    }

    /// Replaces the record that has the same ID, GID and P_Key.
    pub fn register(&mut self, now: Instant, subnet: &Subnet, query: Query<'_>) -> Result<Vec<u8>, SaStatus> {
        let gid = query.get(GID).filter(|_| query.has(&[SERVICE_ID])).ok_or(SaStatus::RequestInvalid)?;
        let port = port_with_gid(subnet, gid).ok_or(SaStatus::InvalidGid)?;
        let (pkey, lease) = (query.get(PKEY).unwrap_or(DEFAULT_PKEY.into()), query.get(LEASE).unwrap_or(FOR_EVER));
        if subnet[port].index_of(pkey as u16).is_none() {
            return Err(SaStatus::RequestInvalid);
        }
        let mut record = query.template[..query.kind.bytes()].to_vec();
        [(PKEY, pkey), (LEASE, lease), (KEY, 0)].into_iter().for_each(|(field, value)| field.set(&mut record, value));
        let identity = ..PKEY.range().end;
        if let Some(index) = self.0.iter().position(|service| service.record[identity] == record[identity]) {
            self.0[index].admits(query)?;
            self.0.remove(index);
        } else if self.0.len() == MAX_SERVICES {
            return Err(SaStatus::NoResources);
        }
        let expires = (lease != FOR_EVER).then(|| now + Duration::from_secs(lease as u64));
        self.0.push(Service { record: record.clone(), key: query.get(KEY).unwrap_or(0), expires });
        Ok(record)
    }

    pub fn delete(&mut self, query: Query<'_>) -> Result<Vec<u8>, SaStatus> {
        let mut found = (0..self.0.len()).filter(|&index| query.without(&[KEY]).matches(&self.0[index].record));
        let index = found.next().ok_or(SaStatus::NoRecords)?;
        if found.next().is_some() {
            return Err(SaStatus::TooManyRecords);
        }
        self.0[index].admits(query)?;
        Ok(self.0.remove(index).record)
    }
}
