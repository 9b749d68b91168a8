//! The port spaces: which ids are bound where, and which of them listen.

use std::collections::HashMap;
use std::net::IpAddr;

use wire::cm::PortSpace;

use super::leases::AGENT;
use super::{Binding, Family, Leases, Owner, PortError, Service};

type Key = (PortSpace, u16);

struct Claim {
    owner: Owner,
    binding: Binding,
    service: Option<Service>,
}

impl Binding {
    fn key(&self) -> Key {
        (self.space, self.address.port())
    }

    fn ip(&self) -> IpAddr {
        self.address.ip().to_canonical()
    }

    fn covers(&self, ip: IpAddr) -> bool {
        match self.ip() {
            IpAddr::V4(own) if own.is_unspecified() => ip.is_ipv4(),
            IpAddr::V6(own) if own.is_unspecified() => ip.is_ipv6() || !self.ipv6_only,
            own => own == ip,
        }
    }

    fn excludes(&self, other: &Self) -> bool {
        !(self.reuse && other.reuse) && (self.covers(other.ip()) || other.covers(self.ip()))
    }
}

#[derive(Default)]
pub struct Ports {
    claims: HashMap<Key, Vec<Claim>>,
    by_owner: HashMap<Owner, Key>,
}

impl Ports {
    pub fn bind(&mut self, leases: &Leases, owner: Owner, mut binding: Binding) -> Result<u16, PortError> {
        if binding.address.port() == 0 {
            binding.address.set_port(leases.take_any(binding.space, AGENT).ok_or(PortError::NoneFree)?);
        } else {
            self.check_free(owner, &binding)?;
            if !leases.take(binding.space, binding.address.port(), AGENT) {
                return Err(if binding.ip().is_unspecified() { PortError::WildcardInUse } else { PortError::InUse });
            }
        }
        self.insert(leases, owner, binding, None);
        Ok(binding.address.port())
    }

    /// Records a binding without checking for conflicts, because a process that restores its state keeps the ports that
    /// it had.
    pub fn insert(&mut self, leases: &Leases, owner: Owner, binding: Binding, service: Option<Service>) {
        self.unbind(leases, owner);
        leases.take(binding.space, binding.address.port(), AGENT);
        let binding = Binding { reuse: binding.reuse && service.is_none(), ..binding };
        self.claims.entry(binding.key()).or_default().push(Claim { owner, binding, service });
        self.by_owner.insert(owner, binding.key());
    }

    pub fn listen(&mut self, leases: &Leases, owner: Owner, service: Service) -> Result<u16, PortError> {
        let claims = self.by_owner.get(&owner).and_then(|key| self.claims.get(key));
        let claim = claims.into_iter().flatten().find(|claim| claim.owner == owner).ok_or(PortError::InUse)?;
        let binding = Binding { reuse: false, ..claim.binding };
        self.check_free(owner, &binding)?;
        self.insert(leases, owner, binding, Some(service));
        Ok(binding.address.port())
    }

    /// Returns the port that it held.
    pub fn unbind(&mut self, leases: &Leases, owner: Owner) -> Option<u16> {
        let key = self.by_owner.remove(&owner)?;
        let claims = self.claims.get_mut(&key)?;
        claims.retain(|claim| claim.owner != owner);
        if claims.is_empty() {
            self.claims.remove(&key);
            leases.free(key.0, key.1, AGENT);
        }
        Some(key.1)
    }

    pub fn unbind_process(&mut self, leases: &Leases, number: usize) {
        let owners: Vec<_> = self.by_owner.keys().copied().filter(|owner| owner.0 == number).collect();
        for owner in owners {
            self.unbind(leases, owner);
        }
    }

    pub fn listener(&self, key: Key, ip: IpAddr, service: Service) -> Option<(Owner, Family)> {
        let serves = |claim: &&Claim| claim.service == Some(service) && claim.binding.covers(ip.to_canonical());
        self.claims.get(&key)?.iter().find(serves).map(|claim| (claim.owner, claim.binding.family))
    }

    fn check_free(&self, owner: Owner, binding: &Binding) -> Result<(), PortError> {
        let mut claims = self.claims.get(&binding.key()).into_iter().flatten();
        match claims.find(|claim| claim.owner != owner && claim.binding.excludes(binding)) {
            None => Ok(()),
            Some(claim) if claim.binding.ip().is_unspecified() || binding.ip().is_unspecified() => {
                Err(PortError::WildcardInUse)
            }
            Some(_) => Err(PortError::InUse),
        }
    }
}
