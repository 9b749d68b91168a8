//! `softfabric run`: points the loader at the drop-in library, then becomes the program.

pub mod capture;
mod devices;
mod findings;
mod library;
pub mod print;
mod program;
mod requirement;
mod search_lists;
pub mod subnet;
pub mod supervisor;
mod tools;
pub mod verdict;

use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, io, ptr};

use clap::builder::{ArgPredicate, PossibleValue};
use engine::{DeviceSpec, LinkKind};
pub use supervisor::die_of;

/// The exit status when the command itself fails, as `env` has it.
pub const OWN_FAILURE: i32 = 125;

pub type Variable = (&'static str, OsString);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    flags: Flags,

    #[command(flatten)]
    verdict: verdict::Options,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

// What `run`, `cluster`, `env` and `sysfs` share.
#[derive(clap::Args)]
pub struct Flags {
    /// Programs of one user see each other only on the same fabric
    #[arg(long, value_name = "NAME", env = "SOFTFABRIC_FABRIC", default_value = "default")]
    pub fabric: agent::Fabric,

    /// The kind of device that the program sees. Both sides need the same
    #[arg(long, value_name = "KIND", env = "SOFTFABRIC_LINK", default_value = "roce", ignore_case = true)]
    #[arg(default_value_ifs = ["topology", "manager", "pkeys"].map(|flag| (flag, ArgPredicate::IsPresent, "ib")))]
    #[arg(value_parser = [PossibleValue::new("roce"), PossibleValue::new("iwarp"), PossibleValue::new("ib").alias("infiniband")])]
    pub link: String,

    /// On iWARP, the newest revision of MPA to speak. With 1, the active side must send first
    #[arg(long, value_name = "N", env = "SOFTFABRIC_MPA_REVISION", default_value = "2", value_parser = ["1", "2"])]
    mpa_revision: String,

    /// Do not explain refused calls and failed completions on stderr
    #[arg(long, short)]
    pub quiet: bool,

    /// Never open a network port: reach programs on this host only
    #[arg(long, conflicts_with = "wire")]
    pub local_only: bool,

    /// Give the fabric this one address of the host, so that several fabrics can reach the network and each other
    #[arg(long, value_name = "IP", conflicts_with = "local_only")]
    pub address: Option<std::net::IpAddr>,

    /// Speak RoCE v2 even to programs on this host. Both sides need it
    #[arg(long)]
    wire: bool,

    /// How to reach the memory of other processes
    #[arg(long, value_name = "METHOD", env = "SOFTFABRIC_PEER_MEMORY", default_value = "auto")]
    #[arg(value_parser = ["auto", "proc-mem"])]
    peer_memory: String,

    #[command(flatten)]
    pub devices: devices::Devices,

    #[command(flatten)]
    pub subnet: subnet::Subnet,

    #[command(flatten)]
    pub tools: tools::Tools,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Library(#[from] library::NoDirectory),
    #[error(transparent)]
    Card(#[from] crate::cards::Error),
    #[error(transparent)]
    Device(#[from] engine::BadDevice),
    #[error(transparent)]
    Subnet(#[from] subnet::Error),
    #[error("cannot find the path of this program (is /proc mounted?): {0}")]
    OwnPath(io::Error),
    #[error("cannot capture to {}: {cause}", file.display())]
    Capture { file: std::path::PathBuf, cause: io::Error },
    #[error("cannot write the report to {}: {cause}", file.display())]
    Report { file: std::path::PathBuf, cause: io::Error },
    #[error("the fault {0:?} is for the hosts of `softfabric cluster`")]
    NeedsCluster(String),
    #[error("cannot start a process for the program: {0}")]
    Fork(io::Error),
    #[error("cannot run {}: {cause}", program.display())]
    Exec { program: OsString, cause: io::Error },
}

impl Error {
    /// The statuses of `env` and the shell.
    pub fn exit_status(&self) -> i32 {
        match self {
            Self::Exec { cause, .. } if cause.kind() == io::ErrorKind::NotFound => 127,
            Self::Exec { .. } => 126,
            _ => OWN_FAILURE,
        }
    }
}

const NCCL_GIN_BY_PROXY: &str = "2";

/// Unpacks the library, and gives the variables that bring it into a program.
pub fn variables(options: Flags) -> Result<Vec<Variable>, Error> {
    let fabric = options.fabric.clone();
    let (devices, variables) = prepare(options, |subnet, library| Ok::<_, Error>(subnet.join(&fabric, library)?))?;
    devices.iter().try_for_each(DeviceSpec::check_interfaces)?;
    Ok(variables)
}

/// The same, with the devices, for a host whose interfaces may not exist yet. `on_subnet` comes first if any is on InfiniBand, and
/// gets the library's directory.
pub fn prepare<E: From<Error>>(
    mut options: Flags,
    on_subnet: impl FnOnce(&mut subnet::Subnet, &Path) -> Result<(), E>,
) -> Result<(Vec<DeviceSpec>, Vec<Variable>), E> {
    let link = LinkKind::named(&options.link).unwrap_or_default();
    let (devices, mut described) = options.devices.prepare(link, options.quiet)?;
    let (directory, mut fitted) = (library::unpack().map_err(Error::from)?, devices.clone());
    if devices.iter().any(|device| device.link.unwrap_or(link) == LinkKind::InfiniBand) {
        on_subnet(&mut options.subnet, &directory)?;
        let is_described = described.iter().any(|(name, _)| *name == "SOFTFABRIC_DEVICE");
        let mut describe = || {
            options.subnet.load(&directory)?;
            options
                .subnet
                .adapters()?
                .map_or(Ok(()), |adapters| DeviceSpec::fit(&mut fitted, is_described, link, &adapters))?;
            Ok::<_, Error>(options.subnet.variables()?)
        };
        described.extend(describe()?);
    } else {
        options.subnet.refuse_flags().map_err(Error::from)?;
    }
    let tools = options.tools.prepare(&fitted, options.quiet)?;
    let inherited = |name| env::var_os(name).unwrap_or_default();
    let settings = [
        ("LD_PRELOAD", search_lists::preload(&inherited("LD_PRELOAD"), &directory)),
        ("LD_LIBRARY_PATH", search_lists::library_path(&inherited("LD_LIBRARY_PATH"), &directory)),
        ("FI_PROVIDER_PATH", search_lists::provider_path(&inherited("FI_PROVIDER_PATH"), &directory)),
        ("ASAN_OPTIONS", search_lists::sanitizer_options(&inherited("ASAN_OPTIONS"))),
        // NCCL's other way to start requests from a GPU needs Mellanox's driver, and 2.28 crashes if left to find that out.
        ("NCCL_GIN_TYPE", env::var_os("NCCL_GIN_TYPE").unwrap_or(NCCL_GIN_BY_PROXY.into())),
        ("SOFTFABRIC_AGENT", env::current_exe().map_err(Error::OwnPath)?.into()),
        ("SOFTFABRIC_FABRIC", options.fabric.to_string().into()),
        ("SOFTFABRIC_LINK", options.link.into()),
        ("SOFTFABRIC_NODE", options.subnet.node.into()),
        ("SOFTFABRIC_MPA_REVISION", options.mpa_revision.into()),
        ("SOFTFABRIC_PEER_MEMORY", options.peer_memory.into()),
    ];
    let switches = [
        ("SOFTFABRIC_QUIET", options.quiet),
        ("SOFTFABRIC_LOCAL_ONLY", options.local_only),
        ("SOFTFABRIC_WIRE", options.wire),
    ];
    let switched_on = switches.into_iter().filter(|(_, on)| *on).map(|(name, _)| (name, "1".into()));
    let address = options.address.map(|ip| ("SOFTFABRIC_ADDRESS", ip.to_string().into()));
    Ok((devices, settings.into_iter().chain(address).chain(switched_on).chain(described).chain(tools).collect()))
}

/// # Safety
/// The process must have one thread.
pub unsafe fn export(variables: impl IntoIterator<Item = Variable>) {
    // SAFETY: passed on.
    variables.into_iter().for_each(|(name, value)| unsafe { env::set_var(name, value) });
}

pub fn run(mut options: Options) -> Result<Infallible, Error> {
    let verdict = options.verdict.prepare(&mut options.flags)?;
    let (capture, is_quiet) =
        (options.flags.tools.capture.clone(), options.flags.quiet || engine::is_set("SOFTFABRIC_QUIET"));
    let count = verdict.least_bytes.map(|_| requirement::Count::new()).transpose().map_err(Error::Fork)?;
    let fabric = options.flags.fabric.clone();
    let path = verdict.findings.as_ref().map(|findings| ("SOFTFABRIC_FINDINGS", findings.path().into()));
    let variables =
        variables(options.flags)?.into_iter().chain(path).chain(count.iter().map(requirement::Count::variable));
    // SAFETY: this process has one thread.
    unsafe { export(variables) };
    if let Some(reason) = program::blindness(&options.command[0]).filter(|_| !is_quiet) {
        eprintln!("softfabric: {} {reason}", options.command[0].display());
    }
    if verdict.findings.is_some() || count.is_some() || rustix::process::getpid().is_init() {
        supervisor::fork(|status| verdict.conclude(status, count.map_or(0, requirement::Count::finish)))
            .map_err(Error::Fork)?;
    }
    subnet::keep(&fabric)?;
    let capture = capture.as_deref().map(capture::start).transpose()?;
    let Err(cause) = exec(&options.command);
    capture.map(capture::Started::undo).transpose()?;
    Err(Error::Exec { program: options.command[0].clone(), cause })
}

/// `Command::exec` would reset the disposition of SIGPIPE.
fn exec(command: &[OsString]) -> io::Result<Infallible> {
    let words = command.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    // SAFETY: `argv` holds at least one C string, all alive in `words`, and ends with a null pointer.
    unsafe { libc::execvp(argv[0], argv.as_ptr()) };
    Err(io::Error::last_os_error())
}
