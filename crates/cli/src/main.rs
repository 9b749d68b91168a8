//! The `softfabric` command.

// Rust's own start-up ignores SIGPIPE and reopens closed standard streams. A program under `run` must inherit neither.
#![cfg_attr(not(test), no_main)]

mod bench;
mod cards;
mod cluster;
mod doctor;
mod explain;
mod fault;
mod manual;
mod run;
mod status;
mod sysfs;
mod topology;

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};

/// RDMA with no card, kernel module or root
#[derive(Parser)]
#[command(name = "softfabric", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a program with softfabric in place of the RDMA libraries
    Run(run::Options),
    /// Run a program on several hosts that exist only for it
    Cluster(cluster::Options),
    /// Run a program on one host of a cluster
    On(cluster::on::Options),
    /// Print the variables that `run` sets, for a shell, an IDE or mpirun
    Env(run::print::Options),
    /// Show a fabric's processes, queue pairs, listeners, regions and counters
    Status(status::Options),
    /// Show the status live, with rates
    Top(status::top::Options),
    /// Print an InfiniBand subnet with its cables' states and traffic, or a route through it
    Topology(topology::Options),
    /// Keep a current copy of the device's /sys in a directory, for programs that go round the C library
    Sysfs(sysfs::Options),
    /// Break a running fabric: a port, a queue pair, a device, a cable, a switch, a host or the network
    Fault(fault::Options),
    /// List the real cards whose limits --card can apply
    Cards(cards::Options),
    /// Say what this machine allows, and how to fix what it lacks
    Doctor(status::FabricOption),
    /// Say what a reject reason, completion status or event number means
    Explain(explain::Options),
    /// Measure latency, message rate and bandwidth between two processes
    Bench(bench::Options),
    /// Print a manual page
    Man(manual::PageOptions),
    /// Print a shell's completion script
    Completions(manual::CompletionOptions),
    /// Serve a fabric on the listening socket that is standard input. The library starts this
    #[command(hide = true)]
    Agent,
    /// Let a process read this one's memory. `doctor` starts this
    #[command(hide = true)]
    Probed,
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    if cluster::ssh::is_called() {
        std::process::exit(cluster::ssh::run());
    }
    let status = match Arguments::parse().command {
        Command::Cluster(options) => fail("cluster", cluster::run(options)),
        Command::On(options) => fail("on", cluster::on::run(options)),
        Command::Run(options) => {
            let Err(error) = run::run(options);
            eprintln!("softfabric: {error}");
            error.exit_status()
        }
        Command::Env(options) => print("env", run::print::print(options)),
        Command::Explain(options) => print("explain", explain::explain(&options)),
        Command::Man(options) => print("man", manual::page(Arguments::command(), &options)),
        Command::Completions(options) => write_out(&manual::completions(Arguments::command(), &options)),
        Command::Status(options) => print("status", status::run(&options)),
        Command::Top(options) => print("top", status::top::run(&options)),
        Command::Topology(options) => print("topology", topology::run(options)),
        Command::Sysfs(options) => print("sysfs", sysfs::run(options).map(|()| String::new())),
        Command::Fault(options) => print("fault", fault::run(&options)),
        Command::Cards(options) => print("cards", cards::run(&options)),
        Command::Doctor(choice) => {
            let (report, can_run) = doctor::run(&choice);
            write_out(report.as_bytes()).max((!can_run).into())
        }
        Command::Bench(options) => print("bench", bench::run(&options).map(|()| String::new())),
        Command::Agent => print("agent", agent::serve_standard_input().map(|()| String::new())),
        Command::Probed => {
            doctor::be_probed();
            0
        }
    };
    // Unlike a return, this flushes Rust's standard output.
    std::process::exit(status)
}

fn print(command: &str, outcome: Result<impl AsRef<[u8]>, impl Display>) -> i32 {
    match outcome {
        Ok(text) => write_out(text.as_ref()),
        Err(error) => {
            eprintln!("softfabric: {command}: {error}");
            1
        }
    }
}

/// For a command that ends as its program does.
fn fail(command: &str, Err(error): Result<std::convert::Infallible, impl Display>) -> i32 {
    eprintln!("softfabric: {command}: {error}");
    run::OWN_FAILURE
}

fn write_out(text: &[u8]) -> i32 {
    std::io::stdout().write_all(text).map_or(1, |()| 0)
}
