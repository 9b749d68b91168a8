//! `softfabric on`: has a cluster start a program with this command's streams, directory and variables.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use engine::Host;

use super::control::{Launch, Request};
use super::{Cluster, Error};
use crate::run::supervisor::{self, Signals};
use crate::status::FabricOption;

#[derive(clap::Args)]
pub struct Options {
    /// The host, such as host2
    host: Host,

    #[command(flatten)]
    choice: FabricOption,

    /// Let the program change the host's network and mounts, and capture packets, as root could
    #[arg(long)]
    admin: bool,

    /// The program and its arguments. Without one, a shell
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn or_shell(command: Vec<OsString>) -> Vec<OsString> {
    if command.is_empty() {
        vec![std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())]
    } else {
        command
    }
}

/// Our three streams. `/dev/null` stands for one that is closed, and for the input unless `has_input`.
pub fn streams(has_input: bool) -> Result<[OwnedFd; 3], Error> {
    let ours = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].map(|fd| fd.try_clone_to_owned().ok());
    let or_null = |fd: Option<OwnedFd>| {
        fd.map_or_else(|| File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from), Ok)
    };
    let [input, output, errors] = ours;
    let all = || Ok([or_null(input.filter(|_| has_input))?, or_null(output)?, or_null(errors)?]);
    all().map_err(|error| Error::System("open /dev/null", error))
}

/// Waits for the program, and passes it our signals meanwhile.
pub fn launch(fabric: &agent::Fabric, launch: Launch, streams: [OwnedFd; 3]) -> Result<ExitStatus, Error> {
    let cluster = Cluster::find(fabric)?.ok_or_else(|| Error::NotRunning(fabric.clone()))?;
    let signals = Signals::block();
    let mut channel = cluster.ask(&Request::Start(launch), &streams.each_ref().map(AsFd::as_fd))?;
    drop(streams);
    let orders = channel.try_clone().map_err(|error| Error::System("copy a descriptor", error))?;
    super::init::spawn(move || while orders.send(&signals.next().signal).is_ok() {})?;
    channel.answer().map(ExitStatus::from_raw)
}

pub fn run(Options { host, choice, admin, command }: Options) -> Result<Infallible, Error> {
    let streams = streams(true)?;
    supervisor::end_as(launch(
        &choice.fabric,
        Launch { is_admin: admin, ..Launch::like_us(host, or_shell(command)) },
        streams,
    )?)
}
