//! An id's multicast groups. On RoCE a group's GID is its IP address, and joining asks nobody. On InfiniBand
//! the GID derives from the address, and the join goes through the SA.

use std::net::IpAddr;

use verbs::Transport;
use wire::Gid;
use wire::cm::CmEventType;

use super::attributes::address_of;
use super::entry::Phase;
use super::subnet::Join;
use super::{Connectable, Detail, Error, Id, Result};

use crate::error::Error as VerbsError;

pub(super) struct Membership {
    group: IpAddr,
    send_only: bool,
    is_attached: bool,
    on_subnet: Option<Join>,
}

impl Membership {
    fn gid(&self) -> Gid {
        self.on_subnet.as_ref().map_or(self.group.into(), |join| join.address.destination)
    }
}

impl Id {
    /// Ends in MULTICAST_JOIN, which carries `token`.
    pub fn join(&self, group: IpAddr, send_only: bool, token: usize) -> Result<()> {
        let group = group.to_canonical();
        self.with(|table| {
            let entry = table.entry(self.handle)?;
            entry.phase.require(&[Phase::Bound, Phase::AddressResolved])?;
            let rule = |text| Error::from(VerbsError::Rule(text));
            let path =
                entry.group_path(group).ok_or(rule("the id is bound to the wildcard: bind it to one address"))?;
            if entry.transport != Transport::Ud {
                return Err(rule("only an id for datagrams (RDMA_PS_UDP) can join a group"));
            } else if !group.is_multicast() {
                return Err(VerbsError::NotMulticast(group.into()).into());
            } else if entry.groups.iter().any(|joined| joined.group == group) {
                return Err(Error::Joined(group));
            }
            let join = || Join::new(entry.local.process(), entry, group, send_only);
            let on_subnet = entry.local.process().node.is_some().then(join).transpose()?;
            let address = on_subnet.as_ref().map_or_else(|| address_of(&entry.local.port, path), |join| join.address);
            entry.groups.push(Membership { group, send_only, is_attached: false, on_subnet });
            let detail = Detail::Group { group, token, address };
            table.raise(self.handle, CmEventType::MulticastJoin, 0, detail);
            Ok(())
        })
    }

    pub(super) fn attach(&self, group: IpAddr, qp: &dyn Connectable) -> Result<()> {
        let wanted = self.with_entry(|entry| {
            let joined = entry.groups.iter_mut().find(|joined| joined.group == group && !joined.send_only);
            Ok(joined.map(|joined| {
                joined.is_attached = true;
                joined.gid()
            }))
        })?;
        wanted.map_or(Ok(()), |gid| Ok(qp.pair().attach(gid)?))
    }

    /// Withdraws the group's event too, if the program has not taken it.
    pub fn leave(&self, group: IpAddr, qp: Option<&dyn Connectable>) -> Result<()> {
        let group = group.to_canonical();
        let left = self.with(|table| {
            let groups = &mut table.entry(self.handle)?.groups;
            let left =
                groups.remove(groups.iter().position(|joined| joined.group == group).ok_or(Error::NotJoined(group))?);
            for event in self.manager.withdraw(table, self.handle) {
                if !matches!(event.detail, Detail::Group { group: other, .. } if other == group) {
                    table.enqueue(self.handle, event);
                }
            }
            Ok(left)
        })?;
        if let Some(qp) = qp.filter(|_| left.is_attached) {
            // The program may have detached it itself.
            let _ = qp.pair().detach(left.gid());
        }
        Ok(())
    }
}
