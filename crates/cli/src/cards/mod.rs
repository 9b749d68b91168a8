//! `softfabric cards`, and the cards that `--card` names.

mod devinfo;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use engine::card::{BUILT_IN, Card};
use engine::limits::{Capabilities, Limits, OnDemand};
use engine::subnet::PKEYS;
use engine::{DeviceSpec, LinkKind};

/// The output for sixteen devices with full GID tables is a tenth of this.
const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Show only this card: a name, or a file that holds the output of `ibv_devinfo -v`
    #[arg(value_name = "CARD")]
    card: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the card {card:?}: {cause}")]
pub struct Error {
    card: String,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("there is no such file, and the built-in cards are {}", BUILT_IN.map(|known| known.name).join(", "))]
    Unknown,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the file is above the limit of {} MiB", MAX_FILE_BYTES >> 20)]
    TooLong,
    #[error(transparent)]
    Devinfo(#[from] devinfo::Error),
    #[error("the file's devices are {0}")]
    NoSuchDevice(String),
}

/// A card, and what its user should know of it.
pub struct Choice {
    pub card: Card,
    pub remarks: Vec<String>,
}

/// How to give a device the link and the ports of the card, where it lacks them.
fn advice(card: &devinfo::Device, (device, link): (&DeviceSpec, LinkKind)) -> Option<String> {
    let (name, ports, is_on_subnet) =
        (&card.card.name, card.ports, device.link.unwrap_or(link) == LinkKind::InfiniBand);
    let for_ports = match card.is_infiniband || is_on_subnet {
        true => "a --topology in which its adapter has them".to_owned(),
        false => format!("--device ports={ports}"),
    };
    let lacks = [
        (card.is_infiniband && !is_on_subnet).then(|| "is on InfiniBand, which takes --link ib".to_owned()),
        (ports > device.ports).then(|| format!("has {ports} ports, which takes {for_ports}")),
    ];
    let lacks = Vec::from_iter(lacks.into_iter().flatten());
    (!lacks.is_empty()).then(|| format!("{name} {}", lacks.join(", and ")))
}

fn from_file(text: &str, device: Option<(&DeviceSpec, LinkKind)>) -> Result<Choice, Cause> {
    let (path, wanted) = match text.rsplit_once(':') {
        Some((path, wanted)) if !Path::new(text).exists() => (path, Some(wanted)),
        _ => (text, None),
    };
    let (file, mut bytes) = (File::open(path), Vec::new());
    let file =
        file.map_err(|error| if error.kind() == io::ErrorKind::NotFound { Cause::Unknown } else { error.into() })?;
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(Cause::TooLong);
    }
    let devices = devinfo::read(&encoding_rs::UTF_8.decode(&bytes).0)?;
    let names = Vec::from_iter(devices.iter().map(|it| it.card.name.as_str())).join(", ");
    let named =
        devices.iter().find(|it| Some(it.card.name.as_str()) == wanted.or(device.map(|(device, _)| &*device.name)));
    if wanted.is_some() && named.is_none() {
        return Err(Cause::NoSuchDevice(names));
    }
    let chosen = named.or(devices.iter().find(|it| it.has_active_port)).unwrap_or(&devices[0]);
    let card = chosen.card.clone();
    let (mut remarks, name) = (Vec::from_iter(device.and_then(|device| advice(chosen, device))), &card.name);
    if named.is_none() && devices.iter().any(|other| other.card.limits() != card.limits()) {
        remarks.push(format!("the devices {names} differ, and {name} is used: to choose another, write {path}:DEVICE"));
    }
    remarks.extend(lacking(&card).map(|lacking| format!("{name} has what softfabric lacks: {lacking}")));
    Ok(Choice { card, remarks })
}

fn lacking(card: &Card) -> Option<String> {
    Some(card.lacking().join(", ")).filter(|list| !list.is_empty())
}

/// A file with several devices gives the one named after a colon, or else the one with the name of `device`, or else the
/// first that is up. The device comes with the link that it has by default.
pub fn choose(text: &str, device: Option<(&DeviceSpec, LinkKind)>) -> Result<Choice, Error> {
    match text.parse() {
        Ok(card) if !Path::new(text).is_file() => Ok(Choice { card, remarks: Vec::new() }),
        _ => from_file(text, device).map_err(|cause| Error { card: text.into(), cause }),
    }
}

fn describe(card: &Card, title: &str) -> String {
    let (limits, ours) = (card.limits(), Limits { pkeys: PKEYS, ..Limits::default() });
    let is_lower = |&(&name, &figure): &(&&'static str, &u64)| {
        let alone = Card { name: String::new(), figures: [(name, figure)].into() };
        name.starts_with("max_") | name.ends_with("_len") | name.ends_with("_mtu") | name.ends_with("_vectors")
            && Limits { pkeys: alone.limits().pkeys.min(PKEYS), ..alone.limits() } != ours
    };
    let lower = Vec::from_iter(card.figures.iter().filter(is_lower).map(|(name, figure)| format!("{name} {figure}")));
    let features = [
        (!limits.has_atomics, "atomics"),
        (limits.on_demand == OnDemand::None, "on-demand paging"),
        (limits.on_demand == OnDemand::Explicit, "implicit on-demand paging"),
        (!limits.has_timestamps, "timestamps"),
    ];
    let flags = (Capabilities::all() - limits.capabilities).iter_names().map(|(name, _)| name);
    let without = Vec::from_iter(features.into_iter().filter(|it| it.0).map(|it| it.1).chain(flags));
    let rows = [
        ("lower limits", lower.join(", ")),
        ("without", without.join(", ")),
        ("softfabric lacks", lacking(card).unwrap_or_default()),
    ];
    let rows =
        rows.into_iter().filter(|(_, list)| !list.is_empty()).map(|(label, list)| format!("  {label}: {list}\n"));
    format!("{}: {title}\n{}", card.name, String::from_iter(rows))
}

pub fn run(options: &Options) -> Result<String, Error> {
    let Some(text) = &options.card else {
        return Ok(BUILT_IN.map(|known| describe(&known.card(), known.description)).join("\n"));
    };
    let card = choose(text, None)?.card;
    let known = BUILT_IN.iter().find(|known| known.card() == card);
    Ok(describe(&card, known.map_or("from ibv_devinfo -v", |known| known.description)))
}
