//! Holds two processes, each with several threads, to the reference model.
//!
//! Thread `n` of one process is connected to thread `n` of the other. Both draw the same rounds from the seed and run
//! them through a model of their own, so each knows what to expect without being told. A round has many requests in
//! flight, in either direction or both, while each thread polls, sleeps on a channel, or makes no call at all. The
//! seed also chooses each thread's queues and memory, and the ways in which it posts, after those of real libraries.
//!
//! The requests are all valid: `crate::generate` covers the errors. On one host the rounds also run while either side is
//! stopped again and again, and until one side is killed.

mod endpoint;
mod memory;
mod peer;
mod plan;
mod shape;
mod upset;
mod worker;

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use rustix::process::{Pid, Signal, kill_process_group};
use softfabric_engine::{Launch, LinkKind, Settings};

use crate::{assert_reached, hosts, number_in, seeds};
use endpoint::Node;
use peer::Peer;
use shape::Shape;
use upset::Upset;
use worker::Worker;

const THREADS: usize = 3;
const SEEDS: u64 = 8;
const KILLS: u64 = 12;
const ROUNDS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stop lasts at most.
const STOP: Duration = Duration::from_millis(2);
/// For all the rounds of one seed. A wait for a completion gives up sooner, and says more.
const SEED_TIMEOUT: Duration = Duration::from_secs(120);
/// Starts each line of a process's output that names something that it has checked.
const REACHED: &str = "reached: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Link {
    SharedMemory,
    Roce,
    Iwarp,
}

impl Link {
    /// Whether the completion of a send or a write shows that it has arrived. On iWARP it shows that TCP has taken it.
    fn acknowledges_messages(self) -> bool {
        self != Self::Iwarp
    }

    fn settings(self, fabric: &str) -> Settings {
        Settings {
            link: if self == Self::Iwarp { LinkKind::Iwarp } else { LinkKind::Roce },
            fabric: fabric.parse().unwrap(),
            launch: Launch::Thread,
            local_only: self != Self::Roce,
            always_wire: self == Self::Roce,
            ..Settings::from_environment().unwrap()
        }
    }
}

/// This program again, as one side of one seed's run.
fn command(test: &str, side: usize, seed: u64) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]);
    command.env("MODEL_SIDE", side.to_string()).env("MODEL_SEED", seed.to_string());
    command
}

/// The life of one process. Side 0 starts side 1, and so is allowed to read its memory.
fn run_side(test: &str, (link, upset): (Link, Upset), side: usize, seed: u64) {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    // The other threads would wait for ever at a barrier for one that has failed.
    panic::set_hook(Box::new(move |failure| {
        let line = format!("side {side}, {}: {failure}\n", thread::current().name().unwrap_or("a thread"));
        // One write keeps the line apart from the other process's.
        eprint!("{line}");
        process::exit(1);
    }));
    let (peer, first_pid) = if side == 0 {
        (Peer::start(&mut command(test, 1, seed)), process::id())
    } else {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
        (Peer::parent(socket), std::os::unix::process::parent_id())
    };
    let mut node = Node::open(link, side, &format!("model-pair-{first_pid}"), &peer);
    let endpoints: Vec<_> = (0..THREADS).map(|thread| node.connect(Shape::draw(seed, thread), &peer)).collect();

    let mut counts: Vec<u64> = thread::scope(|scope| {
        let start = |(index, endpoint)| {
            let worker = Worker::new((link, upset), seed, side, index, endpoint, &peer);
            thread::Builder::new().name(format!("thread {index}")).spawn_scoped(scope, || worker.run(ROUNDS)).unwrap()
        };
        let threads: Vec<_> = endpoints.iter().enumerate().map(start).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });

    if upset == Upset::Kill {
        node.close(&endpoints);
        return assert_eq!(peer.finish().and_then(|status| status.signal()), Some(libc::SIGKILL));
    }
    counts.sort_unstable();
    let total = counts.len() as u64;
    assert!(counts.iter().copied().eq(0..total), "the threads' additions to one counter fetched {counts:?}");
    let [peers_total] = peer.exchange([total]);
    assert_eq!(node.counter(), peers_total, "the counter differs from the number of additions");
    node.close(&endpoints);
    peer.finish().inspect(|status| assert!(status.success(), "the other process ended with {status}"));
}

/// Returns what the two processes printed.
fn run_seed(test: &str, upset: Upset, seed: u64) -> String {
    let (mut reader, writer) = io::pipe().unwrap();
    let mut first = command(test, 0, seed)
        .envs((upset == Upset::Kill).then_some(("SOFTFABRIC_QUIET", "1")))
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .spawn()
        .unwrap();
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut output = Vec::new();
        reader.read_to_end(&mut output).unwrap();
        sender.send(String::from_utf8_lossy(&output).into_owned())
    });
    let deadline = Instant::now() + SEED_TIMEOUT;
    let output = loop {
        if let Ok(output) = receiver.recv_timeout(if upset == Upset::Stops { STOP } else { SEED_TIMEOUT }) {
            break output;
        } else if Instant::now() >= deadline {
            first.kill().unwrap();
            break receiver.recv().unwrap() + "timed out";
        }
        kill_process_group(Pid::from_child(&first), Signal::CONT).unwrap();
    };
    let complaints: Vec<_> = output.lines().filter(|line| !line.contains(REACHED)).collect();
    let is_clean = first.wait().unwrap().success() && !output.contains("softfabric:");
    assert!(is_clean, "MODEL_SEED={seed}:\n{}", complaints.join("\n"));
    output
}

fn explore(name: &str, link: Link, upset: Upset) {
    let test = format!("two_processes::{name}");
    if let (Some(side), Some(seed)) = (number_in("MODEL_SIDE"), number_in("MODEL_SEED")) {
        return run_side(&test, (link, upset), side as usize, seed);
    }
    if link == Link::Roce {
        if !hosts::is_isolated(&test) {
            return;
        }
        hosts::bring_up_loopback();
    }
    let output: String =
        seeds(if upset == Upset::Kill { KILLS } else { SEEDS }).map(|seed| run_seed(&test, upset, seed)).collect();
    let seen: BTreeSet<_> = output.lines().filter_map(|line| Some(line.split_once(REACHED)?.1.to_owned())).collect();
    if upset == Upset::Kill {
        return assert_reached(&seen, "cut-short");
    }
    for target in ["Polls", "Sleeps", "Idles"] {
        let transfers = ["Send", "Write", "Read"].map(|opcode| ["small", "medium", "large"].map(|size| (opcode, size)));
        let kinds = transfers.as_flattened().iter().chain(&[("FetchAdd", "small"), ("CompareSwap", "small")]);
        let kinds: Vec<_> = kinds.map(|(opcode, size)| format!("{size}-{opcode}-{target}")).collect();
        assert_reached(&seen, &kinds.join(" "));
    }
    assert_reached(&seen, "woken seen-by-initiator seen-by-idle-target seen-by-receiver counted");
    assert_reached(&seen, "1-connections 2-connections 16-connections 32-idle one-cq two-cqs");
    assert_reached(&seen, "Private-memory OnDemand-memory Memfd-memory File-memory");
    assert_reached(&seen, "own-receives shared-receives pooled-receive beyond-1-MiB steady paused");
    assert_reached(&seen, "Any-event-Polls Solicited-event-Polls Solicited-event-Sleeps Solicited-event-Idles");
}

#[test]
fn shared_memory_agrees_with_the_model() {
    explore("shared_memory_agrees_with_the_model", Link::SharedMemory, Upset::None);
}

#[test]
fn shared_memory_agrees_while_either_side_is_stopped() {
    explore("shared_memory_agrees_while_either_side_is_stopped", Link::SharedMemory, Upset::Stops);
}

#[test]
fn shared_memory_agrees_until_a_side_is_killed() {
    explore("shared_memory_agrees_until_a_side_is_killed", Link::SharedMemory, Upset::Kill);
}

#[test]
fn roce_agrees_with_the_model() {
    explore("roce_agrees_with_the_model", Link::Roce, Upset::None);
}

#[test]
fn iwarp_agrees_with_the_model() {
    explore("iwarp_agrees_with_the_model", Link::Iwarp, Upset::None);
}
