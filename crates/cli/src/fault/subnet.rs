//! The faults of an InfiniBand subnet's cables and switches.

use agent::subnet::{Fault, Place};
use engine::status::{Command, Observer, Target};

use super::Error;
use crate::topology::{self, Running};

pub const FAULTS: [(&str, &str); 6] = [
    ("cable-pull", "Pull a subnet's cable: at NODE:PORT, all of an adapter's, or those between two nodes"),
    ("cable-restore", "End cable-pull and link-degrade there, or else everywhere"),
    ("link-degrade", "Have a link train again with at most this width or speed, as in `leaf1:3 1xSDR`"),
    ("switch-kill", "Turn a switch off"),
    ("switch-restore", "Turn it on again, with empty tables"),
    ("port-errors", "Raise a port's counter, as in `leaf1:3 symbol_error=100`"),
];

pub fn parse(name: &str, near: Option<String>, second: Option<String>) -> Result<Fault, String> {
    let needs = |what: &str, example: &str| format!("{name} needs {what}, as in `fault {name} {example}`");
    let place = Place { near: near.clone(), far: None };
    Ok(match (name, near, second) {
        ("cable-restore", _, far) => Fault::Restore(Place { far, ..place }),
        ("cable-pull", Some(_), far) => Fault::Pull(Place { far, ..place }),
        ("cable-pull", ..) => return Err(needs("a port", "leaf1:3")),
        ("switch-kill", Some(switch), None) => Fault::KillSwitch(switch),
        ("switch-restore", Some(switch), None) => Fault::RestoreSwitch(switch),
        ("switch-kill" | "switch-restore", ..) => return Err(needs("one switch", "spine1")),
        ("link-degrade", _, Some(link)) => Fault::Degrade(place, link.parse().map_err(|error| format!("{error}"))?),
        ("link-degrade", ..) => return Err(needs("a port and a width or speed", "leaf1:3 1xSDR")),
        (_, _, setting) => {
            let parts = setting
                .as_ref()
                .and_then(|text| text.split_once('='))
                .and_then(|(counter, amount)| Some((counter, amount.parse().ok()?)));
            let (counter, amount) =
                parts.ok_or(needs("a port, a counter and an amount", "leaf1:3 symbol_error=100"))?;
            Fault::Errors(place, counter.parse().map_err(|error| format!("{error}"))?, amount)
        }
    })
}

/// Returns once the processes know of it.
pub fn inject(fault: &Fault, fabric: &agent::Fabric) -> Result<String, Error> {
    match Running::find(fabric)? {
        Running::InCluster(cluster) => Ok(cluster.inject(&super::Fault::Subnet(fault.clone()))?),
        Running::Here(monitor) => {
            let lines = monitor.subnet().inject(fault.clone()).map_err(topology::Error::from)?;
            Observer::new(fabric)?.inject(Command::CheckPaths, Target::default())?;
            Ok(lines)
        }
    }
}
