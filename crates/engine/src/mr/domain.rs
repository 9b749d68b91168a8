//! Protection domains, XRC domains and address handles.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use agent::{Client, XrcOpening};
use rustix::fs::{AtFlags, StatxFlags};
use verbs::{Address, AddressAttributes};

use super::MrTable;
use crate::context_state::ContextState;
use crate::error::{Error, NOT_ON_IWARP, Result};
use crate::process::Process;
use crate::registry::UseCount;
use crate::report::report;
use crate::settings::LinkKind;

pub struct Domain {
    pub(crate) context: Arc<ContextState>,
    pub(crate) table: Arc<MrTable>,
    /// Unique in the process. Messages name the domain by it.
    pub handle: u32,
    pub users: UseCount,
}

impl Domain {
    pub(crate) fn new(context: &Arc<ContextState>, table: &Arc<MrTable>) -> Result<Arc<Self>> {
        context.check_works()?;
        table.domains.take(1)?;
        let handle = table.process.next_serial();
        let domain =
            Arc::new(Self { context: context.clone(), table: table.clone(), handle, users: UseCount::default() });
        table.live_domains.lock().insert(handle, Arc::downgrade(&domain));
        context.objects.enter();
        Ok(domain)
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("protection domain", "regions, windows, queues or address handles")?;
        self.table.domains.give_back(1);
        self.table.live_domains.lock().remove(&self.handle);
        self.context.objects.leave();
        Ok(())
    }
}

pub struct AddressHandle {
    pub domain: Arc<Domain>,
    pub address: Address,
}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, attributes: AddressAttributes) -> Result<Self> {
        if domain.table.process.settings.link == LinkKind::Iwarp {
            return Err(Error::Unsupported(NOT_ON_IWARP));
        }
        domain.context.check_works()?;
        let address = domain.table.process.address(attributes)?;
        domain.table.address_handles.take(1).map_err(|error| domain.table.process.settings.blame_card(error))?;
        domain.users.enter();
        Ok(Self { domain: domain.clone(), address })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        self.domain.users.leave();
        self.domain.table.address_handles.give_back(1);
    }
}

/// Groups XRC receivers, across the processes that open it through the same file.
pub struct XrcDomain {
    pub(crate) context: Arc<ContextState>,
    /// Never zero.
    pub(crate) identity: u64,
    pub(crate) users: UseCount,
    /// Counts the handles on a domain that has a file.
    agent: Weak<Client>,
}

impl XrcDomain {
    pub(crate) fn open(
        context: &Arc<ContextState>,
        process: &Process,
        file: Option<BorrowedFd<'_>>,
        opening: XrcOpening,
    ) -> Result<Arc<Self>> {
        let mut hasher = DefaultHasher::new();
        match file.map(rustix::fs::fstat).transpose().map_err(Error::system("use the XRC domain's descriptor"))? {
            Some(file) => (file.st_dev, file.st_ino).hash(&mut hasher),
            None => (process.id, process.next_serial()).hash(&mut hasher),
        }
        // A deleted file's inode number may pass to a new file while its domain is still open.
        let born = file.and_then(|file| rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok());
        born.map_or((0, 0), |file| (file.stx_btime.tv_sec, file.stx_btime.tv_nsec)).hash(&mut hasher);
        let (identity, agent) = (hasher.finish() | 1, process.agent()?);
        if file.is_some() && !agent.open_xrc_domain(identity, opening)? {
            return Err(if opening.may_create { Error::XrcDomainExists } else { Error::NoXrcDomain });
        }
        let agent = file.map_or(Weak::new(), |_| Arc::downgrade(&agent));
        context.objects.enter();
        Ok(Arc::new(Self { context: context.clone(), identity, users: UseCount::default(), agent }))
    }

    pub fn close(&self) -> Result<()> {
        self.users.check_none("XRC domain", "queue pairs or shared receive queues")?;
        if let Some(Err(error @ agent::JoinError::NoAnswer)) =
            self.agent.upgrade().map(|agent| agent.close_xrc_domain(self.identity))
        {
            report("ibv_close_xrcd", error);
        }
        self.context.objects.leave();
        Ok(())
    }
}
