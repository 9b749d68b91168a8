//! `softfabric bench`: measures verbs between two processes, and checks the bytes that they moved.
//!
//! The client chooses and times the rounds, and the server answers them. They coordinate over a byte stream.

mod control;
mod endpoint;
mod hosts;
mod report;
mod rounds;
mod session;
mod workload;

use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use engine::{Launch, Settings};
use indicatif::{ProgressBar, ProgressStyle};
use wire::WcStatus;

use report::Report;
use workload::Workload;

#[derive(clap::Args)]
pub struct Options {
    /// Measure against `softfabric bench --listen` on this host, in place of a second process here
    host: Option<String>,

    /// Serve one `softfabric bench HOST` from another host
    #[arg(long, conflicts_with_all = ["host", "json", "seconds"])]
    listen: bool,

    /// The TCP port on which two hosts meet
    #[arg(long, default_value_t = hosts::DEFAULT_PORT)]
    port: u16,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,

    /// About how long to measure, in all
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,

    /// Serve the client at the other end of standard input
    #[arg(long, hide = true)]
    partner: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.001 to 3600")
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Verbs(#[from] engine::Error),
    #[error("cannot start the second process: {0}")]
    Start(io::Error),
    #[error("cannot listen on TCP port {port}: {cause}")]
    Listen { port: u16, cause: io::Error },
    #[error("cannot reach {host} on TCP port {port}: {cause}. Does `softfabric bench --listen` run there?")]
    Connect { host: String, port: u16, cause: io::Error },
    #[error("the other process ended before the measurements did")]
    PeerGone,
    #[error("cannot understand the other process: {0}")]
    Control(serde_json::Error),
    #[error("a request failed with {0}")]
    Failed(WcStatus),
    #[error("{workload} left {found:#x} in word {index} of the buffer, not {expected:#x}")]
    Corrupt { workload: Workload, index: usize, found: u64, expected: u64 },
    #[error("cannot print the results: {0}")]
    Output(io::Error),
}

pub fn run(options: &Options) -> Result<(), Error> {
    // A closed pipe or socket must come back as an error.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    let program = std::env::current_exe().map_err(Error::Start)?;
    let shared = Settings { launch: Launch::Program(program.clone()), ..Settings::from_environment()? };
    // Only one fabric on a host can own the RoCE port, so this short-lived one takes it only if it needs the wire.
    let apart = Settings {
        local_only: !shared.always_wire,
        address: shared.address.filter(|_| shared.always_wire),
        ..shared.clone()
    };
    let report = if options.listen {
        let (stream, address) = hosts::accept(options.port)?;
        return serve(stream, &shared, Some(address));
    } else if options.partner {
        return serve(UnixStream::from(io::stdin().as_fd().try_clone_to_owned().map_err(Error::Start)?), &apart, None);
    } else if let Some(host) = &options.host {
        let (stream, address) = hosts::connect(host, options.port)?;
        measure(stream, &shared, Some(address), options.seconds)?
    } else {
        measure_here(&program, apart, options.seconds)?
    };
    match writeln!(io::stdout(), "{}", if options.json { report.json() } else { report.table() }) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Output(error)),
        _ => Ok(()),
    }
}

fn serve(stream: impl io::Read + Write, settings: &Settings, address: Option<IpAddr>) -> Result<(), Error> {
    match session::serve(stream, settings, address) {
        Err(Error::PeerGone) => Ok(()),
        outcome => outcome,
    }
}

fn measure_here(program: &Path, settings: Settings, time: Duration) -> Result<Report, Error> {
    let fabric = format!("bench-{}", std::process::id());
    let (ours, theirs) = UnixStream::pair().map_err(Error::Start)?;
    let mut partner = Command::new(program)
        .args(["bench", "--partner"])
        .env("SOFTFABRIC_FABRIC", &fabric)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .map_err(Error::Start)?;
    let settings = Settings { fabric: fabric.parse().expect("letters, a dash and digits"), ..settings };
    let report = measure(&ours, &settings, None, time);
    let _ = partner.kill();
    let _ = partner.wait();
    report
}

/// The bar shows only where stderr is a terminal.
fn measure(
    stream: impl io::Read + Write,
    settings: &Settings,
    address: Option<IpAddr>,
    time: Duration,
) -> Result<Report, Error> {
    let workloads = Workload::all();
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("a valid template");
    let bar = ProgressBar::new(workloads.len() as u64).with_style(style);
    let share = time / workloads.len() as u32;
    let timings = session::Client::connect(stream, settings, address).and_then(|mut client| {
        let time_one = |&workload: &Workload| {
            bar.set_message(workload.to_string());
            let timing = client.time(workload, share)?;
            bar.inc(1);
            Ok(timing)
        };
        workloads.iter().map(time_one).collect::<Result<Vec<_>, Error>>()
    });
    bar.finish_and_clear();
    Ok(Report::new(&timings?))
}
