//! Protection domains, XRC domains and address handles, and the counts that keep objects in use from being destroyed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use crate::{Address, AddressAttributes, Context, Error, Result};

/// How many objects rest on this one.
#[derive(Debug, Default)]
pub struct Users(AtomicUsize);

impl Users {
    pub fn enter(&self) {
        self.0.fetch_add(1, AcqRel);
    }

    pub fn leave(&self) {
        self.0.fetch_sub(1, AcqRel);
    }

    pub fn check_none(&self, what: &'static str, users: &'static str) -> Result<()> {
        match self.0.load(Acquire) {
            0 => Ok(()),
            count => Err(Error::InUse { what, count, users }),
        }
    }
}

/// A limit on something that has no table of its own.
pub struct Quota {
    what: &'static str,
    most: usize,
    used: AtomicUsize,
}

impl Quota {
    pub fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, used: AtomicUsize::new(0) }
    }

    pub fn take(&self, amount: usize) -> Result<()> {
        let taken = self
            .used
            .fetch_update(AcqRel, Acquire, |used| used.checked_add(amount).filter(|&total| total <= self.most));
        taken.map(drop).map_err(|_| Error::Exhausted { what: self.what, most: self.most })
    }

    pub fn give_back(&self, amount: usize) {
        self.used.fetch_sub(amount, AcqRel);
    }
}

pub struct Domain {
    pub context: Arc<Context>,
    /// Unique in the process. Messages name the domain by it.
    pub handle: u32,
    pub users: Users,
}

impl Domain {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        context.check_works()?;
        context.device.domains.take(1)?;
        Ok(Arc::new(Self { context: context.clone(), handle: context.device.next_serial(), users: Users::default() }))
    }

    pub fn destroy(&self) -> Result<()> {
        self.users.check_none("protection domain", "regions, windows, queues or address handles")?;
        self.context.device.domains.give_back(1);
        Ok(())
    }
}

pub struct AddressHandle {
    pub domain: Arc<Domain>,
    pub address: Address,
}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, attributes: AddressAttributes) -> Result<Self> {
        if domain.context.device.settings.link == crate::LinkKind::Iwarp {
            return Err(Error::Unsupported(crate::link::NOT_ON_IWARP));
        }
        domain.context.check_works()?;
        let address = Address::new(attributes)?;
        domain.context.device.address_handles.take(1)?;
        domain.users.enter();
        Ok(Self { domain: domain.clone(), address })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        self.domain.users.leave();
        self.domain.context.device.address_handles.give_back(1);
    }
}

/// Groups XRC receivers, across the processes that open it through the same file.
pub struct XrcDomain {
    pub(crate) context: Arc<Context>,
    /// Never zero.
    pub(crate) identity: u64,
    pub(crate) users: Users,
}

impl XrcDomain {
    /// Without a file, the domain is this handle's alone.
    pub fn open(context: &Arc<Context>, file: Option<BorrowedFd<'_>>) -> Result<Arc<Self>> {
        let mut hasher = DefaultHasher::new();
        match file.map(rustix::fs::fstat).transpose().map_err(Error::system("use the XRC domain's descriptor"))? {
            Some(file) => (file.st_dev, file.st_ino).hash(&mut hasher),
            None => (context.device.id, context.device.next_serial()).hash(&mut hasher),
        }
        Ok(Arc::new(Self { context: context.clone(), identity: hasher.finish() | 1, users: Users::default() }))
    }

    pub fn close(&self) -> Result<()> {
        self.users.check_none("XRC domain", "queue pairs or shared receive queues")
    }
}
