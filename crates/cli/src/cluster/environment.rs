//! The variables of a host's programs.

use std::ffi::OsString;

use engine::Host;

use super::{Plan, files};
use crate::run::Variable;

/// These would keep a host to itself.
pub const WITHHELD: [&str; 2] = ["SOFTFABRIC_LOCAL_ONLY", "SOFTFABRIC_ADDRESS"];

/// Those that say where a program runs, whatever its starter had.
pub fn of_host(plan: &Plan, host: Host) -> Vec<Variable> {
    let own = [
        ("SOFTFABRIC_CLUSTER", plan.fabric.to_string()),
        ("SOFTFABRIC_HOST", host.to_string()),
        ("SOFTFABRIC_HOST_INDEX", host.index().to_string()),
        ("SOFTFABRIC_HOSTS", Vec::from_iter(plan.hosts().map(|host| host.to_string())).join(",")),
        ("HOSTNAME", host.to_string()),
    ];
    plan.variables.iter().cloned().chain(own.map(|(name, value)| (name, value.into()))).collect()
}

/// The stand-in for `ssh` comes first.
pub fn search_path(inherited: Option<&OsString>) -> OsString {
    let (ours, usual) = (agent::cluster::path(files::PROGRAMS), "/usr/local/bin:/usr/bin:/bin".into());
    let theirs = std::env::split_paths(inherited.unwrap_or(&usual)).filter(|entry| *entry != ours);
    std::env::join_paths([ours.clone()].into_iter().chain(theirs)).unwrap_or(usual)
}
