//! `softfabric bench`.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Fabric, Process, eventually};

fn bench(fabric: &Fabric, flags: &[&str]) -> Command {
    let mut command = fabric.plain(fabric.binary());
    command.arg("bench").args(flags);
    command
}

/// The partner's process, once it is connected and at work.
fn partner_of(leader: &Process) -> Pid {
    let is_busy_partner = |pid: &&str| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let user_ticks = read("stat").split(' ').nth(13).and_then(|ticks| ticks.parse::<u32>().ok());
        read("cmdline").contains("--partner") && user_ticks > Some(5)
    };
    let mut partner = None;
    assert!(eventually(|| {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", leader.id())).unwrap();
        partner = children.split_whitespace().find(is_busy_partner).and_then(|pid| Pid::from_raw(pid.parse().ok()?));
        partner.is_some()
    }));
    partner.unwrap()
}

#[test]
fn json_holds_every_figure_and_nothing_stays_behind() {
    let fabric = Fabric::new();
    let finished = Process::start(&mut bench(&fabric, &["--json", "--seconds", "0.2"])).succeed();
    assert_eq!(finished.stderr, "");
    let report: serde_json::Value = serde_json::from_str(&finished.stdout).unwrap();
    for (index, operation) in ["send", "write", "read", "fetch_add", "compare_swap"].into_iter().enumerate() {
        let row = &report["results"][index];
        assert_eq!(row["operation"], operation);
        let has =
            ["latency_seconds", "messages_per_second", "bytes_per_second"].map(|key| row[key].as_f64() > Some(0.0));
        assert_eq!(has, [true, true, index < 3], "{row}");
    }
    fabric.assert_nothing_stays_behind();
}

#[test]
fn one_cpu_is_enough_for_the_table() {
    let fabric = Fabric::new();
    let mut command = fabric.plain("taskset");
    command.args(["--cpu-list", &rustix::thread::sched_getcpu().to_string()]).arg(fabric.binary());
    let table = Process::start(command.args(["bench", "--seconds", "0.2"])).succeed().stdout;
    assert_eq!(["µs", "M/s", "GB/s"].map(|unit| table.matches(unit).count()), [5, 5, 3], "{table}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let fabric = Fabric::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut leader = bench(&fabric, &["--seconds", "0.05"]).stdin(Stdio::null()).stdout(writer).spawn().unwrap();
    assert!(eventually(|| leader.try_wait().unwrap().is_some()));
    assert!(leader.wait().unwrap().success());
}

#[test]
fn the_death_of_the_partner_is_reported() {
    let fabric = Fabric::new();
    let leader = Process::start(&mut bench(&fabric, &["--seconds", "600"]));
    kill_process(partner_of(&leader), Signal::KILL).unwrap();
    let finished = leader.finish();
    assert_eq!((finished.status.code(), finished.stdout.as_str()), (Some(1), ""));
    assert!(finished.stderr.contains("the other process ended"), "{}", finished.stderr);
}

#[test]
fn the_partner_ends_with_its_leader() {
    let fabric = Fabric::new();
    let leader = Process::start(&mut bench(&fabric, &["--seconds", "600"]));
    partner_of(&leader);
    kill_process(Pid::from_raw(leader.id() as i32).unwrap(), Signal::KILL).unwrap();
    fabric.assert_nothing_stays_behind();
}
