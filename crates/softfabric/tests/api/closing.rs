//! Dropping the last handle gives back every descriptor, thread and mapping that the library took.

use std::any::Any;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use softfabric::{Access, Result, Setup};

use crate::harness::{Side, in_processes};
use crate::options;

const CYCLES: usize = 500;
const TIMEOUT: Duration = Duration::from_secs(20);
/// glibc would otherwise keep the stacks and the malloc arenas of threads that have ended.
const NO_CACHES: &str = "glibc.pthread.stack_cache_size=0:glibc.malloc.arena_max=1";

#[derive(Debug, PartialEq, Eq)]
struct Usage {
    descriptors: usize,
    threads: usize,
    shared_bytes: u64,
}

/// `sharing` is the last letter of a mapping's permissions: `s` for shared and `p` for private.
fn mapped_bytes(sharing: char) -> u64 {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let size = |line: &str| {
        let mut columns = line.split(['-', ' ']).map(|column| u64::from_str_radix(column, 16).unwrap());
        let start = columns.next().unwrap();
        columns.next().unwrap() - start
    };
    let lines = maps.lines().filter(|line| !line.ends_with("[heap]") && !line.ends_with("[stack]"));
    lines.filter(|line| line.split(' ').nth(1).unwrap().ends_with(sharing)).map(size).sum()
}

/// An agent that outlived its process's last handle was never joined, and glibc unmaps its stack only when it frees another.
fn private_bytes() -> u64 {
    thread::spawn(|| ()).join().unwrap();
    mapped_bytes('p')
}

fn usage() -> Usage {
    let [descriptors, threads] = ["/proc/self/fd", "/proc/self/task"].map(|path| fs::read_dir(path).unwrap().count());
    Usage { descriptors, threads, shared_bytes: mapped_bytes('s') }
}

type Handles = Vec<Box<dyn Any>>;

fn client(side: &Side, number: usize) -> Result<Handles> {
    let device = options().fabric(&side.fabric).open()?;
    let mut client = device.connect(side.address(), Setup::new())?;
    let buffer = client.write(device.buffer_from(&number.to_ne_bytes())?, side.remote())?.wait()?;
    let buffer = client.send(buffer)?.wait()?;
    Ok(vec![Box::new(device), Box::new(client), Box::new(buffer)])
}

fn server(side: &Side, number: usize) -> Result<Handles> {
    let device = options().fabric(&side.fabric).open()?;
    let listener = side.listen(&device)?;
    let mut server = listener.next_request()?.accept(Setup::new().receive(device.buffer(8)?))?;
    let exposed = side.expose(&device, 8, Access::ReadWrite)?;
    let message = server.next_message()?;
    assert_eq!(message[..], number.to_ne_bytes());
    Ok(vec![Box::new(device), Box::new(listener), Box::new(server), Box::new(exposed), Box::new(message)])
}

/// Other tests' threads would spoil the counts, so the test starts itself again, alone.
fn leaves_nothing(test: &str, link: &str) {
    if env::var_os("CLOSING_ALONE").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", &format!("closing::{test}")]).env("CLOSING_ALONE", "1");
        let output = again.env("GLIBC_TUNABLES", NO_CACHES).env("SOFTFABRIC_LINK", link).output().unwrap();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        return assert!(stdout.contains(" 1 passed"), "{stdout}{stderr}");
    }
    in_processes(&[&|side| cycles(side, client), &|side| cycles(side, server)]);
}

fn cycles(side: &Side, open: fn(&Side, usize) -> Result<Handles>) -> Result<()> {
    let (before, mut at_first) = (usage(), None);
    for number in 0..CYCLES {
        let mut handles = open(side, number)?;
        // Each kind of handle takes its turn at being the last.
        let first = number % handles.len();
        handles.rotate_left(first);
        side.meet();
        drop(handles);
        side.meet();
        // A thread stays in /proc for a moment after it has been joined.
        let deadline = Instant::now() + TIMEOUT;
        while usage().threads != before.threads && Instant::now() < deadline {
            thread::yield_now();
        }
        assert_eq!(usage(), before, "after cycle {number}");
        // The C library maps some memory at its first use, and keeps it.
        at_first.get_or_insert_with(private_bytes);
        // A process keeps the fabric's agent for as long as another uses it, so neither may begin the next cycle yet.
        side.meet();
    }
    assert_eq!(Some(private_bytes()), at_first);
    Ok(())
}

#[test]
fn dropping_the_last_handle_leaves_nothing_on_one_host() {
    leaves_nothing("dropping_the_last_handle_leaves_nothing_on_one_host", "roce");
}

#[test]
fn dropping_the_last_handle_leaves_nothing_on_iwarp() {
    leaves_nothing("dropping_the_last_handle_leaves_nothing_on_iwarp", "iwarp");
}

#[test]
fn dropping_the_last_handle_leaves_nothing_on_infiniband() {
    leaves_nothing("dropping_the_last_handle_leaves_nothing_on_infiniband", "ib");
}
