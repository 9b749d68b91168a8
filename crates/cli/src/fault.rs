//! `softfabric fault`: breaks a fabric while its programs run.

use engine::status::{Command, Observer, Outcome};
use wire::Qpn;

use crate::status::{FabricOption, display::text};

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    fault: Fault,

    #[command(flatten)]
    choice: FabricOption,

    /// Strike only this process
    #[arg(long, global = true)]
    pid: Option<u32>,
}

#[derive(clap::Subcommand)]
enum Fault {
    /// Take the port down: IBV_EVENT_PORT_ERR, and nothing gets through
    PortDown,
    /// Bring the port up again: IBV_EVENT_PORT_ACTIVE
    PortUp,
    /// Put one queue pair in the error state: IBV_EVENT_QP_FATAL, and its requests are flushed
    QpError {
        /// As `softfabric status` shows it
        #[arg(value_parser = qpn)]
        qpn: Qpn,
    },
    /// Make the device fail: IBV_EVENT_DEVICE_FATAL, and every request is flushed
    DeviceFatal,
}

fn qpn(text: &str) -> Result<Qpn, &'static str> {
    let number = crate::explain::number(text).filter(|&number| number <= Qpn::MULTICAST.get());
    number.map(Qpn::new).ok_or("give a number of 24 bits, such as 0x4c000")
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Engine(#[from] engine::Error),
    #[error("fabric {0} has no {1}: see `softfabric status`")]
    Missing(agent::Fabric, String),
}

pub fn run(Options { fault, choice: FabricOption { fabric }, pid }: Options) -> Result<String, Error> {
    let (order, done) = match fault {
        Fault::PortDown => (Command::PortDown, "the port is down".into()),
        Fault::PortUp => (Command::PortUp, "the port is up".into()),
        Fault::QpError { qpn } => (Command::FailQp(qpn), format!("QP {qpn} is in the error state")),
        Fault::DeviceFatal => (Command::FailDevice, "the device has failed".into()),
    };
    let line = |(process, outcome): (agent::Identity, Outcome)| {
        let outcome = match outcome {
            Outcome::Done => &done,
            Outcome::Pending => "does not answer, and gets the fault when it runs again",
            Outcome::NoSuchQp => return None,
        };
        Some(format!("pid {} ({}): {outcome}\n", process.pid, text(&process.name)))
    };
    let lines: String = Observer::new(&fabric)?.inject(order, pid)?.into_iter().filter_map(line).collect();
    let missing = match (order, pid) {
        _ if !lines.is_empty() => return Ok(lines),
        (Command::FailQp(qpn), Some(pid)) => format!("QP {qpn} in pid {pid}"),
        (Command::FailQp(qpn), None) => format!("QP {qpn}"),
        (_, Some(pid)) => format!("process with pid {pid}"),
        (_, None) => "process".into(),
    };
    Err(Error::Missing(fabric, missing))
}
