//! Debian's verbs programs, unmodified.

use crate::harness::{Fabric, Finished, Process, eventually, require};

#[test]
fn ibv_devices_lists_one_device() {
    require("ibv_devices", "ibverbs-utils");
    let listed = Fabric::new().start(&["ibv_devices"]).succeed();
    let devices: Vec<_> = listed.stdout.lines().skip(2).filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!((devices, listed.stderr.as_str()), (vec!["soft0"], ""));
}

#[test]
fn ibv_devinfo_shows_an_active_roce_port() {
    require("ibv_devinfo", "ibverbs-utils");
    let shown = Fabric::new().start(&["ibv_devinfo", "-v"]).succeed();
    for fact in ["soft0", "PORT_ACTIVE", "Ethernet", "fe80:", "::ffff:", "RoCE v2", "ATOMIC_HCA"] {
        assert!(shown.stdout.contains(fact), "no {fact} in:\n{}", shown.stdout);
    }
    assert_eq!(shown.stderr, "");
}

#[test]
fn ibv_asyncwatch_waits_for_events() {
    require("ibv_asyncwatch", "ibverbs-utils");
    let fabric = Fabric::new();
    let watcher = fabric.start(&["ibv_asyncwatch"]);
    let asleep = || std::fs::read_to_string(format!("/proc/{}/stat", watcher.id())).unwrap().contains(") S ");
    let waits = || watcher.stdout().contains("soft0: async event FD") && asleep();
    assert!(eventually(|| waits() || watcher.has_ended()) && !watcher.has_ended(), "{watcher}");
    watcher.assert_quiet();
}

fn run_pair(fabric: &Fabric, line: &str, package: &str) -> [Finished; 2] {
    require(line.split(' ').next().unwrap(), package);
    fabric.server_and_client(line)
}

pub fn check_pingpong(fabric: &Fabric, line: &str) {
    for side in run_pair(fabric, line, "ibverbs-utils") {
        assert!(side.stdout.contains("200 iters in") && !side.stdout.contains("invalid data"), "{}", side.stdout);
    }
}

pub fn check_xsrq_pingpong(fabric: &Fabric, line: &str) {
    for side in run_pair(fabric, line, "ibverbs-utils") {
        assert!(side.stdout.contains("success"), "{side:?}");
    }
}

/// The client must print a row of figures for each size.
pub fn check_perftest(fabric: &Fabric, line: &str) {
    let [_, client] = run_pair(fabric, line, "perftest");
    check_figures(&client, line);
}

/// perftest opens this file for XRC, and another user's run may have left it. In a cluster it can be covered.
fn check_perftest_on_xrc(client_host: &str, line: &str) {
    require("ib_send_bw", "perftest");
    let script = format!(
        ": >domain; for host in host1 host2; do
             [ ! -e /tmp/xrc_domain ] || softfabric on --admin $host -- mount --bind domain /tmp/xrc_domain
         done
         {line} >/dev/null & until ss -ltn | grep -q :18515; do sleep 0.02; done
         softfabric on {client_host} -- {line} host1; wait $!"
    );
    check_figures(
        &Process::start(&mut Fabric::new().cluster("--mtu 1024", &["sh", "-ec", &script])).succeed_quietly(),
        line,
    );
}

#[test]
fn perftest_runs_on_xrc() {
    for program in ["ib_send_lat -n 200", "ib_send_bw", "ib_write_bw", "ib_read_bw"] {
        check_perftest_on_xrc("host1", &format!("{program} -F -c XRC"));
    }
    check_perftest_on_xrc("host2", "ib_send_bw -F -c XRC -n 200");
}

fn check_figures(client: &Finished, line: &str) {
    let figures = |row: &str| row.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>().ok();
    let rows: Vec<_> = client.stdout.lines().filter_map(figures).filter(|row| row.len() >= 5).collect();
    let sizes = if line.contains(" -a") { 23 } else { 1 };
    // Only the count of iterations is certain. On a busy machine perftest fails to time its clock, and prints rates of 0.
    assert!(rows.len() == sizes && rows.iter().all(|row| row[1] > 0.0), "{}", client.stdout);
}

macro_rules! pairs {
    ($check:ident, $every:literal; $($name:ident: $line:literal,)+) => {$(
        #[test]
        fn $name() {
            $check(&Fabric::new(), concat!($line, " ", $every));
        }
    )+};
}

pairs! {
    check_pingpong, "-g 1 -c -n 200";
    rc_pingpong_runs: "ibv_rc_pingpong",
    rc_pingpong_runs_on_events: "ibv_rc_pingpong -e",
    rc_pingpong_runs_through_the_wr_calls: "ibv_rc_pingpong -N",
    rc_pingpong_runs_with_timestamps: "ibv_rc_pingpong -t",
    rc_pingpong_runs_with_on_demand_paging: "ibv_rc_pingpong -o -P",
    rc_pingpong_runs_with_implicit_on_demand_paging: "ibv_rc_pingpong -o -O",
    rc_pingpong_runs_in_device_memory: "ibv_rc_pingpong -j",
    rc_pingpong_runs_across_pid_namespaces: "unshare --map-current-user --pid --fork --kill-child ibv_rc_pingpong -s 50000",
    uc_pingpong_runs: "ibv_uc_pingpong",
    ud_pingpong_runs: "ibv_ud_pingpong -s 1024",
    srq_pingpong_runs: "ibv_srq_pingpong",
}

pairs! {
    check_xsrq_pingpong, "-g 1";
    xsrq_pingpong_runs: "ibv_xsrq_pingpong",
}

pairs! {
    check_perftest, "-F";
    send_lat_runs: "ib_send_lat -n 200",
    send_lat_runs_at_all_sizes: "ib_send_lat -a -n 20",
    send_lat_runs_on_events: "ib_send_lat -e -n 200",
    send_lat_runs_on_uc: "ib_send_lat -c UC -n 200",
    send_lat_runs_on_ud: "ib_send_lat -c UD -n 200",
    send_lat_runs_with_an_srq: "ib_send_lat --use-srq -n 200",
    send_bw_runs: "ib_send_bw",
    send_bw_runs_at_all_sizes: "ib_send_bw -a -n 100",
    send_bw_runs_both_ways: "ib_send_bw -b",
    send_bw_runs_on_eight_queue_pairs: "ib_send_bw -q 8",
    send_bw_runs_on_events: "ib_send_bw -e",
    // UC and UD drop what finds no receive, and the server waits for every message: send no more than it posts at first.
    send_bw_runs_on_uc: "ib_send_bw -c UC -n 500",
    send_bw_runs_on_ud: "ib_send_bw -c UD -s 1024 -n 500",
    send_bw_runs_with_an_srq: "ib_send_bw --use-srq",
    send_bw_runs_with_on_demand_paging: "ib_send_bw --odp",
    write_lat_runs: "ib_write_lat -n 200",
    write_lat_runs_at_all_sizes: "ib_write_lat -a -n 20",
    write_lat_runs_on_uc: "ib_write_lat -c UC -n 200",
    write_bw_runs: "ib_write_bw",
    write_bw_runs_at_all_sizes: "ib_write_bw -a -n 100",
    write_bw_runs_both_ways: "ib_write_bw -b",
    write_bw_runs_on_eight_queue_pairs: "ib_write_bw -q 8 -n 1000",
    write_bw_runs_with_chained_requests: "ib_write_bw -l 20 -s 100 -n 2000 -Q 20",
    write_bw_runs_on_uc: "ib_write_bw -c UC",
    write_bw_runs_with_on_demand_paging: "ib_write_bw --odp",
    read_lat_runs: "ib_read_lat",
    read_lat_runs_at_all_sizes: "ib_read_lat -a -n 20",
    read_lat_runs_on_events: "ib_read_lat -e",
    read_bw_runs: "ib_read_bw",
    read_bw_runs_at_all_sizes: "ib_read_bw -a -n 100",
    read_bw_runs_both_ways: "ib_read_bw -b",
    read_bw_runs_on_eight_queue_pairs: "ib_read_bw -q 8",
    read_bw_runs_on_events: "ib_read_bw -e",
    read_bw_runs_with_on_demand_paging: "ib_read_bw --odp",
    atomic_lat_runs: "ib_atomic_lat",
    atomic_lat_runs_compare_and_swap: "ib_atomic_lat -A CMP_AND_SWAP",
    atomic_lat_runs_on_events: "ib_atomic_lat -e",
    atomic_bw_runs: "ib_atomic_bw",
    atomic_bw_runs_both_ways: "ib_atomic_bw -b",
    atomic_bw_runs_on_eight_queue_pairs: "ib_atomic_bw -q 8",
    atomic_bw_runs_on_events: "ib_atomic_bw -e",
}
