//! The flags of `run` and `env` that say which devices a program sees.

use std::collections::BTreeSet;

use engine::limits::MAX_DEVICES;
use engine::{DeviceSpec, LinkKind};

use super::{Error, Variable};
use crate::cards;

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub struct Devices {
    /// Present this many devices, named soft0 and up
    #[arg(long, value_name = "N", env = "SOFTFABRIC_DEVICES", value_parser = clap::value_parser!(u8).range(1..=MAX_DEVICES as i64))]
    devices: Option<u8>,

    /// Describe a device, as in name=mlx5_0,link=roce,interface=eth1,ports=2,card=connectx-5. May be repeated
    #[arg(long, value_name = "SPEC", env = "SOFTFABRIC_DEVICE", value_delimiter = ';')]
    device: Vec<DeviceSpec>,

    /// Keep to the limits of a real card: a name from `softfabric cards`, or a file with the output of `ibv_devinfo -v`
    #[arg(long, value_name = "CARD", env = "SOFTFABRIC_CARD")]
    card: Option<String>,

    /// Give every port this active MTU, whatever its network interface has
    #[arg(long, value_name = "BYTES", env = "SOFTFABRIC_MTU", value_parser = ["256", "512", "1024", "2048", "4096"])]
    pub mtu: Option<String>,
}

impl Devices {
    /// Returns the devices, and the variables that describe them. A file's figures go into those, as the program may be
    /// unable to read it.
    pub fn prepare(self, link: LinkKind, quiet: bool) -> Result<(Vec<DeviceSpec>, Vec<Variable>), Error> {
        let (is_default, card) =
            (self.devices.is_none() && self.device.is_empty(), self.card.filter(|card| !card.is_empty()));
        let mut devices = DeviceSpec::complete(self.device, self.devices.unwrap_or(1).into(), link)?;
        let mut remarks = BTreeSet::new();
        let mut resolve = |text: &String, device: &DeviceSpec| {
            let choice = cards::choose(text, Some((device, link)))?;
            remarks.extend(choice.remarks);
            Ok::<_, Error>(choice.card.to_string())
        };
        // A pipe can be read only once, so a device looks for its own name only in a regular file.
        let shared = card.as_ref().filter(|card| !std::path::Path::new(card).is_file() || is_default);
        let shared = shared.map(|card| resolve(card, &devices[0])).transpose()?;
        for device in &mut devices {
            let own = device.card.as_ref().or(card.as_ref().filter(|_| shared.is_none()));
            device.card = own.map(|card| resolve(card, device)).transpose()?;
        }
        remarks.iter().filter(|_| !quiet).for_each(|remark| eprintln!("softfabric: card: {remark}"));
        let described = Vec::from_iter(devices.iter().map(DeviceSpec::to_string)).join(";");
        let mut variables = Vec::from_iter((!is_default).then(|| ("SOFTFABRIC_DEVICE", described.into())));
        variables.extend(card.map(|_| ("SOFTFABRIC_CARD", shared.unwrap_or_default().into())));
        variables.extend(self.mtu.map(|mtu| ("SOFTFABRIC_MTU", mtu.into())));
        Ok((devices, variables))
    }
}
