//! `softfabric topology`: prints an InfiniBand subnet, or a route through it.

use agent::Monitor;
use agent::subnet::{Picture, SubnetError};

use crate::cluster::{self, Cluster};
use crate::run::subnet;
use crate::status::FabricOption;

#[derive(clap::Args)]
pub struct Options {
    /// Show the route from this node: a host, a description, a LID or a GUID, perhaps with :PORT
    #[arg(requires = "to")]
    from: Option<String>,

    /// The node that the route leads to
    to: Option<String>,

    /// With dot, print for Graphviz
    #[arg(long, default_value = "text", value_parser = ["text", "dot"])]
    format: String,

    /// Show this topology as the built-in manager would bring it up, in place of the subnet that runs
    #[arg(long, value_name = "FILE")]
    topology: Option<String>,

    #[command(flatten)]
    choice: FabricOption,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] subnet::Error),
    #[error(transparent)]
    Subnet(#[from] SubnetError),
    #[error(transparent)]
    Agent(#[from] agent::JoinError),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
}

/// Where a fabric's subnet runs.
pub enum Running {
    Here(Monitor),
    InCluster(Cluster),
}

impl Running {
    pub fn find(fabric: &agent::Fabric) -> Result<Self, Error> {
        let here = Monitor::connect(fabric)?.filter(|monitor| monitor.subnet().plan().is_ok_and(|plan| plan.is_some()));
        match here {
            Some(monitor) => Ok(Self::Here(monitor)),
            None => Ok(Self::InCluster(Cluster::find(fabric)?.ok_or(SubnetError::NoSubnet)?)),
        }
    }
}

pub fn run(options: Options) -> Result<String, Error> {
    let picture = Picture { is_graphviz: options.format == "dot", route: options.from.zip(options.to) };
    if let Some(source) = options.topology {
        return Ok(picture.of(subnet::read(&source)?.0).map_err(SubnetError::Refused)?);
    }
    match Running::find(&options.choice.fabric)? {
        Running::Here(monitor) => Ok(monitor.subnet().draw(picture)?),
        Running::InCluster(cluster) => Ok(cluster.draw(picture)?),
    }
}
