//! Breaking a cluster, and ending it.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::c_programs::check_case;
use crate::cluster::script;
use crate::harness::{Fabric, Process, children_of, compile, eventually, require};

fn run_case(links: &[&str], case: &str) {
    for link in links {
        let fabric = Fabric::new();
        let program = fabric.install(&compile("cluster"));
        let line = format!(
            "for n in 2 3; do softfabric on host$n -- {program} serve >/dev/null 2>&1 & done; exec {program} {case}"
        );
        check_case(&script(&fabric, &format!("-n 3 --link {link}"), &line).succeed());
    }
}

#[test]
fn a_partition_fails_a_transfer_and_healing_allows_another() {
    run_case(&["roce", "ib"], "a_partition_fails_a_transfer_and_healing_allows_another");
}

#[test]
fn a_partition_of_the_way_back_loses_the_answers() {
    run_case(&["roce", "ib"], "a_partition_of_the_way_back_loses_the_answers");
}

#[test]
fn a_crashed_host_says_no_goodbye_and_comes_back_empty() {
    run_case(&["roce", "ib"], "a_crashed_host_says_no_goodbye_and_comes_back_empty");
}

#[test]
fn a_request_outlasts_a_short_pause_or_partition() {
    run_case(&["roce", "ib"], "a_request_outlasts_a_short_pause_or_partition");
}

#[test]
fn ucx_finds_out_that_its_peers_host_has_crashed() {
    require("io_demo", "ucx-utils");
    let line = "export UCX_TLS=rc_v,ud_v UCX_SOCKADDR_TLS_PRIORITY=rdmacm UCX_RC_TIMEOUT=100ms UCX_KEEPALIVE_INTERVAL=100ms
        ssh host2 io_demo -p 1337 -q >/dev/null & until softfabric status | grep -q :1337; do sleep 0.05; done
        io_demo -p 1337 -q -i 0 -c 1 -o write 10.77.0.2 & until softfabric status | grep -q '^host1.* MB'; do sleep 0.05; done
        softfabric fault crash host2; wait";
    let fabric = Fabric::new();
    let cluster = script(&fabric, "", line);
    let has_noticed = |said: String| {
        said.contains("IBV_WC_RETRY_EXC_ERR") && said.contains("has crashed host2") && said.contains("Endpoint timeout")
    };
    assert!(eventually(|| has_noticed(cluster.to_string()) || cluster.has_ended()), "{cluster}");
    assert!(has_noticed(cluster.to_string()), "{cluster}");
}

#[test]
fn a_fault_for_one_host_spares_the_others_and_lasts_while_nothing_runs() {
    let state = "grep -h . /sys/class/infiniband/soft1/ports/1/state /sys/devices/softfabric.1/infiniband/soft1/ports/1/state | xargs";
    for link in ["roce", "ib"] {
        let line =
            format!("softfabric fault port-down --host host2 --device soft1 >/dev/null; {state}; ssh host2 '{state}'");
        let shown = script(&Fabric::new(), &format!("--devices 2 --link {link}"), &line).succeed().stdout;
        assert_eq!(shown, "4: ACTIVE 4: ACTIVE\n1: DOWN 1: DOWN\n", "{link}");
    }
}

#[test]
fn faults_follow_their_schedule_and_a_crash_is_no_failure_of_each() {
    let fabric = Fabric::new();
    let line = "[ $SOFTFABRIC_HOST != host3 ] || exec sleep infinity
        until softfabric status | grep -q '^host3.*crashed'; do sleep 0.05; done; softfabric status | grep -c 'cut off from host2'";
    let mut command = fabric.plain(fabric.binary());
    command.args([
        "cluster",
        "-n3",
        "--each",
        "--fault",
        "crash@300ms host3",
        "--fault",
        "partition host1 host2 --one-way",
    ]);
    let mut lines =
        Vec::from_iter(Process::start(command.args(["sh", "-c", line])).succeed().stdout.lines().map(String::from));
    lines.sort();
    assert_eq!(lines, ["host1: 1", "host2: 1"]);
}

#[test]
fn a_mistaken_fault_is_named() {
    let fabric = Fabric::new();
    for (words, complaint) in [
        ("crash", "needs a host"),
        ("crash host9", "there is no host9"),
        ("crash node2", "no host's name"),
        ("partition host1 host1,host2", "host1 is on both sides"),
        ("partition host1,host2", "no host is left"),
        ("pause host1 host2", "join hosts with commas"),
        ("resume@1s..2s host1", "no end"),
    ] {
        let refused = script(&fabric, "", &format!("softfabric fault {words}")).finish();
        assert!(refused.status.code() == Some(1) && refused.stderr.contains(complaint), "{refused:?}");
    }
    assert!(fabric.tool(&["fault", "crash", "host1"]).finish().stderr.contains("no cluster runs"));
    assert!(fabric.tool(&["run", "--fault", "crash@1s host1", "true"]).finish().stderr.contains("for the hosts of"));
}

#[test]
fn ctrl_c_ends_even_what_ignores_it() {
    let fabric = Fabric::new();
    for line in ["echo up; exec sleep infinity", "trap '' INT; setsid sleep infinity & echo up; wait"] {
        let cluster = script(&fabric, "--each", line);
        assert!(eventually(|| cluster.stdout().lines().count() == 2), "{cluster}");
        kill_process_group(Pid::from_raw(cluster.id() as i32).unwrap(), Signal::INT).unwrap();
        assert_eq!(cluster.finish().status.signal(), Some(libc::SIGINT));
    }
    fabric.assert_nothing_stays_behind();
}

#[test]
fn nothing_remains_after_sigkill_at_any_moment() {
    let (fabric, mut random) = (Fabric::new(), fastrand::Rng::with_seed(1));
    let listing = || Process::start(fabric.plain("find").args([".", "-not", "-path", "./.cache*"])).succeed().stdout;
    let before = listing();
    for round in 0..100 {
        let flags = format!("-n 3 --each --link {}", ["roce", "ib"][round % 2]);
        let cluster = script(&fabric, &flags, "setsid ibv_asyncwatch & ssh host1 sleep infinity");
        // However slow the machine is, some rounds get as far as their programs.
        let has_programs = || children_of(cluster.id()).into_iter().any(|first| !children_of(first).is_empty());
        assert!(round < 90 || eventually(has_programs), "round {round}");
        std::thread::sleep(Duration::from_micros(random.u64(..1 << (10 + round % 9))));
        kill_process(Pid::from_raw(cluster.id() as i32).unwrap(), Signal::KILL).unwrap();
        // Its group is left alone until all has gone, so that only the cluster's own means are tested.
        let has_our_home =
            |process: fs::DirEntry| fs::read_link(process.path().join("cwd")).is_ok_and(|cwd| cwd == fabric.home());
        assert!(eventually(|| !fs::read_dir("/proc").unwrap().flatten().any(has_our_home)), "round {round}");
    }
    fabric.assert_nothing_stays_behind();
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains("softfabric"));
    assert_eq!((listing(), fs::exists("/dev/shm/.softfabric").unwrap()), (before, false));
}
