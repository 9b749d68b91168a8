//! Protection domains, XRC domains and address handles.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use verbs::{Address, AddressAttributes};

use super::MrTable;
use crate::context_state::ContextState;
use crate::error::{Error, NOT_ON_IWARP, Result};
use crate::process::Process;
use crate::registry::UseCount;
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
        Ok(Arc::new(Self { context: context.clone(), table: table.clone(), handle, users: UseCount::default() }))
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("protection domain", "regions, windows, queues or address handles")?;
        self.table.domains.give_back(1);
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
        let address = domain.table.process.port.address(attributes)?;
        domain.table.address_handles.take(1)?;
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
}

impl XrcDomain {
    pub(crate) fn open(
        context: &Arc<ContextState>,
        process: &Process,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<Arc<Self>> {
        let mut hasher = DefaultHasher::new();
        match file.map(rustix::fs::fstat).transpose().map_err(Error::system("use the XRC domain's descriptor"))? {
            Some(file) => (file.st_dev, file.st_ino).hash(&mut hasher),
            None => (process.id, process.next_serial()).hash(&mut hasher),
        }
        Ok(Arc::new(Self { context: context.clone(), identity: hasher.finish() | 1, users: UseCount::default() }))
    }

    pub fn close(&self) -> Result<()> {
        self.users.check_none("XRC domain", "queue pairs or shared receive queues")
    }
}
