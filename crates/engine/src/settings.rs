//! How a process joins its fabric. `softfabric run` passes its flags in these variables.

use std::env;

use agent::{Fabric, Launch};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub fabric: Fabric,
    pub launch: Launch,
    /// Reach peers' memory through `/proc/PID/mem` alone.
    pub proc_mem_only: bool,
    /// Never open the wire.
    pub local_only: bool,
    /// Use the wire even for peers on this host.
    pub always_wire: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            local_only: is_set("SOFTFABRIC_LOCAL_ONLY"),
            always_wire: is_set("SOFTFABRIC_WIRE"),
            fabric: parse("SOFTFABRIC_FABRIC", "1 to 48 letters, digits, dots, dashes and underscores", |name| {
                name.parse().ok()
            })?,
            launch: env::var_os("SOFTFABRIC_AGENT")
                .filter(|path| !path.is_empty())
                .map_or(Launch::Thread, |path| Launch::Program(path.into())),
            proc_mem_only: parse("SOFTFABRIC_PEER_MEMORY", "auto or proc-mem", |way| match way {
                "auto" => Some(false),
                "proc-mem" => Some(true),
                _ => None,
            })?,
        })
    }
}

/// An unset or empty variable gives the default.
fn parse<T: Default>(variable: &'static str, expected: &'static str, read: impl Fn(&str) -> Option<T>) -> Result<T> {
    let value = env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned();
    if value.is_empty() { Ok(T::default()) } else { read(&value).ok_or(Error::Setting { variable, value, expected }) }
}

pub(crate) fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}
