//! Which XRC domains exist on the fabric, for `O_CREAT` and `O_EXCL`. One exists while some process has it open.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::protocol::{Reply, Request};
use crate::{Client, JoinError};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct XrcOpening {
    pub may_create: bool,
    pub may_exist: bool,
}

impl XrcOpening {
    pub const ANY: Self = Self { may_create: true, may_exist: true };
}

/// For each domain, the number of the process behind each of its handles.
#[derive(Default)]
pub(crate) struct Domains(HashMap<u64, Vec<usize>>);

impl Domains {
    /// Returns whether `opening` allows it.
    pub fn open(&mut self, process: usize, domain: u64, opening: XrcOpening) -> bool {
        let is_allowed = if self.0.contains_key(&domain) { opening.may_exist } else { opening.may_create };
        if is_allowed {
            self.0.entry(domain).or_default().push(process);
        }
        is_allowed
    }

    pub fn close(&mut self, process: usize, domain: u64) {
        let Some(holders) = self.0.get_mut(&domain) else { return };
        holders.iter().position(|&holder| holder == process).map(|index| holders.swap_remove(index));
        if holders.is_empty() {
            self.0.remove(&domain);
        }
    }

    pub fn is_any_shared(&self, processes: [usize; 2]) -> bool {
        self.0.values().any(|holders| processes.iter().all(|process| holders.contains(process)))
    }

    pub fn handle_leave(&mut self, process: usize) {
        self.0.retain(|_, holders| {
            holders.retain(|&holder| holder != process);
            !holders.is_empty()
        });
    }
}

impl Client {
    /// Returns whether `opening` allows it.
    pub fn open_xrc_domain(&self, domain: u64, opening: XrcOpening) -> Result<bool, JoinError> {
        let mut session = self.session();
        let is_open =
            matches!(session.requests.ask(&Request::OpenXrcDomain(domain, opening), &[])?.0, Reply::Done(true));
        session.xrc_domains.extend(is_open.then_some(domain));
        Ok(is_open)
    }

    pub fn close_xrc_domain(&self, domain: u64) -> Result<(), JoinError> {
        let mut session = self.session();
        let held = &mut session.xrc_domains;
        held.iter().position(|&known| known == domain).map(|index| held.swap_remove(index));
        Ok(session.requests.ask(&Request::CloseXrcDomain(domain), &[]).map(drop)?)
    }
}
