//! The flags that describe an InfiniBand subnet.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use agent::Monitor;
use agent::subnet::{BadNodeName, BadTopology, MAX_FILE_BYTES, NodeName, Plan, SubnetError, Topology};

use super::Variable;

/// The copy of a file is removed when another is made, if no run has used it for so long.
const STALE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

#[derive(clap::Args)]
#[command(next_help_heading = "InfiniBand")]
pub struct Subnet {
    /// The adapter that the program runs on. In a topology: a host, a description or a GUID. A cluster takes a list
    #[arg(long, value_name = "NAME", env = "SOFTFABRIC_NODE", default_value = "host")]
    pub node: String,

    /// The subnet's switches and cables: a file from ibnetdiscover or for ibsim, fat-tree:ADAPTERS or torus:XxYxZ
    #[arg(long, value_name = "FILE", env = "SOFTFABRIC_TOPOLOGY")]
    pub topology: Option<String>,

    /// With none, ports stay in INIT until a subnet manager such as opensm runs [default: builtin]
    #[arg(long, value_name = "WHICH", env = "SOFTFABRIC_MANAGER", value_parser = ["builtin", "none"])]
    manager: Option<String>,

    /// Have the built-in manager give the node's ports these P_Keys, in this order, as in 0x8001,0xffff
    #[arg(long, value_name = "KEYS", env = "SOFTFABRIC_PKEYS", value_parser = pkeys)]
    pkeys: Option<String>,

    /// The topology once it has been read, and what the library is to load it from.
    #[arg(skip)]
    loaded: Option<(Topology, String)>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the topology {0}: {1}")]
    Topology(String, BadTopology),
    #[error("the topology {0} is no text in UTF-8 or UTF-16: save it as UTF-8")]
    Encoding(String),
    #[error("cannot keep a copy of the topology beside the library: {0}")]
    Copy(io::Error),
    #[error(transparent)]
    Node(#[from] BadNodeName),
    #[error(transparent)]
    Subnet(#[from] SubnetError),
    #[error("the fabric already runs with --manager {0}: leave the flag out to join it, or use another --fabric")]
    OtherManager(&'static str),
    #[error("--pkeys is for the built-in manager: give opensm a partitions.conf")]
    PkeysWithoutManager,
    #[error("--topology, --manager and --pkeys are for InfiniBand: add --link ib")]
    OtherLink,
}

fn pkeys(text: &str) -> Result<String, String> {
    engine::parse_pkeys(text).map(|_| text.into()).ok_or(format!("give {}", engine::PKEY_LIST))
}

/// With the text of a file. A pipe can be read only once.
pub fn read(source: &str) -> Result<(Topology, Option<String>), Error> {
    let blame = |error| Error::Topology(source.into(), error);
    if Topology::is_generated(source) {
        return Ok((Topology::load(source).map_err(blame)?, None));
    }
    let mut bytes = Vec::new();
    File::open(source)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| blame(error.into()))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        _ if bytes.len() as u64 > MAX_FILE_BYTES => Err(blame(BadTopology::TooLong)),
        (text, _, has_errors) if has_errors || text.contains('\0') => Err(Error::Encoding(source.into())),
        (text, ..) => Ok((text.parse().map_err(blame)?, Some(text.into()))),
    }
}

/// Writes a topology where the program and the agent can read it. The copy's name depends only on what it holds.
fn keep_copy(library: &Path, text: &str, topology: &Topology) -> io::Result<String> {
    let (directory, mut hash) = (library.join("topologies"), DefaultHasher::new());
    topology.hash(&mut hash);
    let path = directory.join(format!("{:016x}", hash.finish()));
    if File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).is_err() {
        fs::create_dir_all(&directory)?;
        let is_stale = |old: &fs::DirEntry| {
            old.metadata().and_then(|it| it.modified()).is_ok_and(|time| time + STALE < SystemTime::now())
        };
        fs::read_dir(&directory)?.flatten().filter(is_stale).for_each(|old| _ = fs::remove_file(old.path()));
        let mut draft =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o644)).tempfile_in(&directory)?;
        draft.write_all(text.as_bytes())?;
        draft.persist(&path)?;
    }
    path.into_os_string().into_string().or(Err(io::ErrorKind::InvalidFilename.into()))
}

impl Subnet {
    pub fn is_named(&self) -> bool {
        self.node != NodeName::default().to_string()
    }

    /// For devices that are all on Ethernet. Variables that an outer `run` has set do no harm there.
    pub fn refuse_flags(&self) -> Result<(), Error> {
        let given = [
            (&self.topology, "SOFTFABRIC_TOPOLOGY"),
            (&self.manager, "SOFTFABRIC_MANAGER"),
            (&self.pkeys, "SOFTFABRIC_PKEYS"),
        ];
        if given.iter().all(|(value, name)| **value == std::env::var(name).ok()) {
            Ok(())
        } else {
            Err(Error::OtherLink)
        }
    }

    /// Reads the topology, if there is one.
    pub fn load(&mut self, library: &Path) -> Result<Option<&Topology>, Error> {
        if let (None, Some(source)) = (&self.loaded, self.topology.as_ref().filter(|source| !source.is_empty())) {
            let (topology, text) = read(source)?;
            let copy = text.map(|text| keep_copy(library, &text, &topology)).transpose().map_err(Error::Copy)?;
            self.loaded = Some((topology, copy.unwrap_or(source.clone())));
        }
        Ok(self.loaded.as_ref().map(|(topology, _)| topology))
    }

    fn plan(&self) -> Plan {
        Plan {
            topology: self.loaded.as_ref().map(|(_, source)| source.clone()),
            is_unmanaged: self.manager.as_deref() == Some("none"),
        }
    }

    /// Takes on what the flags leave open from the subnet that the fabric has already.
    pub fn join(&mut self, fabric: &agent::Fabric, library: &Path) -> Result<(), Error> {
        let monitor = Monitor::connect(fabric).ok().flatten();
        let Some(running) = monitor.and_then(|monitor| monitor.subnet().plan().ok()).flatten() else { return Ok(()) };
        let manager = if running.is_unmanaged { "none" } else { "builtin" };
        if self.manager.get_or_insert(manager.into()) != manager {
            return Err(Error::OtherManager(manager));
        }
        self.topology = self.topology.take().or(running.topology.clone());
        self.load(library)?;
        // Runs with different homes keep their copies in different directories.
        match (&mut self.loaded, running.topology) {
            (None, None) => {}
            (Some((_, ours)), Some(its)) if Path::new(ours).file_name() == Path::new(&its).file_name() => *ours = its,
            _ => return Err(SubnetError::OtherTopology.into()),
        }
        Ok(())
    }

    /// The adapters that `--node` picks. `None` without a topology.
    pub fn adapters(&self) -> Result<Option<Vec<agent::subnet::NodeSpec>>, Error> {
        let Some((topology, _)) = &self.loaded else { return Ok(self.node.parse::<NodeName>().map(|_| None)?) };
        let picked = topology.pick(self.is_named().then_some(&self.node));
        Ok(Some(picked.map_err(|error| self.blame(error))?.into_iter().cloned().collect()))
    }

    pub fn blame(&self, error: BadTopology) -> Error {
        Error::Topology(self.topology.clone().unwrap_or_default(), error)
    }

    pub fn variables(&self) -> Result<Vec<Variable>, Error> {
        let Plan { topology, is_unmanaged } = self.plan();
        if is_unmanaged && self.pkeys.is_some() {
            return Err(Error::PkeysWithoutManager);
        }
        let manager = self.manager.clone().filter(|_| is_unmanaged || std::env::var_os("SOFTFABRIC_MANAGER").is_some());
        let all = [
            ("SOFTFABRIC_TOPOLOGY", topology),
            ("SOFTFABRIC_MANAGER", manager),
            ("SOFTFABRIC_PKEYS", self.pkeys.clone()),
        ];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect())
    }
}

/// Keeps a subnet that these variables describe for as long as this process lasts, also while none of its programs has a device
/// open. A cluster's lasts by itself.
pub fn keep(fabric: &agent::Fabric) -> Result<(), Error> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let plan = Plan {
        topology: variable("SOFTFABRIC_TOPOLOGY"),
        is_unmanaged: variable("SOFTFABRIC_MANAGER").is_some_and(|it| it == "none"),
    };
    let is_wanted = plan != Plan::default() && variable("SOFTFABRIC_CLUSTER") != Some(fabric.to_string());
    let agent = std::env::var_os("SOFTFABRIC_AGENT").filter(|_| is_wanted);
    Ok(agent.map_or(Ok(()), |agent| agent::keep_subnet(fabric, Path::new(&agent), &plan))?)
}
