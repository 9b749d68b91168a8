//! The `softfabric` command.

// Rust's own start-up ignores SIGPIPE and reopens closed standard streams. A program under `run` must inherit neither.
#![cfg_attr(not(test), no_main)]

mod bench;
mod explain;
mod run;

use std::ffi::c_int;
use std::io::Write;

use clap::{Parser, Subcommand};

/// RDMA with no card, kernel module or root
#[derive(Parser)]
#[command(name = "softfabric", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with softfabric in place of the RDMA libraries
    Run(run::Options),
    /// Say what a reject reason, completion status or event number means
    Explain(explain::Options),
    /// Measure latency, message rate and bandwidth between two processes
    Bench(bench::Options),
    /// Serve a fabric on the listening socket that is standard input. The library starts this
    #[command(hide = true)]
    Agent,
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    let status = match Arguments::parse().command {
        Command::Run(options) => {
            let Err(error) = run::run(options);
            eprintln!("softfabric: {error}");
            error.exit_status()
        }
        Command::Explain(options) => match explain::explain(&options) {
            Ok(text) => std::io::stdout().write_all(text.as_bytes()).map_or(1, |()| 0),
            Err(error) => {
                eprintln!("softfabric: explain: {error}");
                1
            }
        },
        Command::Bench(options) => bench::run(&options).map_or_else(
            |error| {
                eprintln!("softfabric: bench: {error}");
                1
            },
            |()| 0,
        ),
        Command::Agent => agent::serve_standard_input().map_or_else(
            |error| {
                eprintln!("softfabric: agent: {error}");
                1
            },
            |()| 0,
        ),
    };
    // Unlike a return, this flushes Rust's standard output.
    std::process::exit(status)
}
