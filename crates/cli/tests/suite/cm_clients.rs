//! Debian's programs that connect through librdmacm, unmodified. Each fabric has port spaces of its own.

use std::net::{TcpListener, TcpStream};

use crate::harness::{Fabric, Finished, Process, Side, eventually, require};

fn start(fabric: &Fabric, line: &str, package: &str) -> Process {
    start_on(Side::Server, fabric, line, package)
}

fn start_on(side: Side, fabric: &Fabric, line: &str, package: &str) -> Process {
    let words: Vec<_> = line.split_whitespace().collect();
    require(words[0], package);
    fabric.start_on(side, &[], &words)
}

/// Runs a client, again for as long as it finds nobody listening.
fn client_of(server: &Process, fabric: &Fabric, line: &str, package: &str) -> Finished {
    let mut last = None;
    let met = eventually(|| {
        let client = last.insert(start_on(Side::Client, fabric, line, package));
        !eventually(|| client.has_ended()) || !client.to_string().contains("Nobody listens") || server.has_ended()
    });
    let client = last.unwrap();
    assert!(met && client.has_ended() && !client.has_failed(), "{client}\nserver: {server}");
    client.succeed_quietly()
}

fn pair(server: &str, client: &str, package: &str) -> [Finished; 2] {
    check_pair(&Fabric::new(), server, client, package)
}

pub fn check_pair(fabric: &Fabric, server: &str, client: &str, package: &str) -> [Finished; 2] {
    let server = start(fabric, server, package);
    let client = client_of(&server, fabric, client, package);
    let server = server.succeed_quietly();
    fabric.assert_nothing_stays_behind();
    [server, client]
}

pub fn rping(fabric: &Fabric, flags: &str) {
    let [_, client] =
        check_pair(fabric, &format!("rping -s {flags}"), &format!("rping -c -v -V -C 20 {flags}"), "rdmacm-utils");
    assert!(client.stdout.contains("rdma-ping-19:"), "{client:?}");
}

#[test]
fn rping_validates_its_data() {
    rping(&Fabric::new(), "-a 127.0.0.1");
}

#[test]
fn rping_runs_over_ipv6() {
    rping(&Fabric::new(), "-a ::1");
}

#[test]
fn rping_readies_its_own_queue_pairs() {
    rping(&Fabric::new(), "-a 127.0.0.1 -q");
}

#[test]
fn a_persistent_rping_serves_one_client_after_another() {
    let fabric = Fabric::new();
    let server = start(&fabric, "rping -s -P -a 127.0.0.1", "rdmacm-utils");
    for _ in 0..3 {
        let client = client_of(&server, &fabric, "rping -c -v -V -C 5 -a 127.0.0.1", "rdmacm-utils");
        assert!(client.stdout.contains("rdma-ping-4:"), "{client:?}");
    }
    assert!(!server.has_ended(), "{server}");
    server.assert_quiet();
}

fn example(program: &str, flags: &str) {
    let line = format!("{program} {flags}");
    for side in pair(&format!("{line} -b 127.0.0.1"), &format!("{line} -s 127.0.0.1"), "rdmacm-utils") {
        assert!(side.stdout.contains("data transfers complete") && side.stdout.contains("return status 0"), "{side:?}");
    }
}

#[test]
fn ucmatose_exchanges_messages() {
    example("ucmatose", "");
}

#[test]
fn ucmatose_migrates_its_ids() {
    example("ucmatose", "-m");
}

#[test]
fn udaddy_exchanges_datagrams() {
    example("udaddy", "");
}

/// A client of many connections could find the server listening halfway through, so it waits for the server to sleep.
fn many_connections(line: &str) -> [Finished; 2] {
    let fabric = Fabric::new();
    let server = start(&fabric, &format!("{line} -b 127.0.0.1"), "rdmacm-utils");
    let waits_for_an_event = || {
        let place = std::fs::read_to_string(format!("/proc/{}/wchan", server.id())).unwrap_or_default();
        place.contains("eventfd") || place.contains("do_wait_intr")
    };
    assert!(eventually(|| waits_for_an_event() || server.has_ended()), "{server}");
    let client = start(&fabric, &format!("{line} -s 127.0.0.1"), "rdmacm-utils").succeed_quietly();
    server.assert_quiet();
    // cmtime's server never ends.
    if line.starts_with("cmtime") {
        let _ = rustix::process::kill_process(
            rustix::process::Pid::from_raw(server.id() as i32).unwrap(),
            rustix::process::Signal::TERM,
        );
    }
    [server.finish(), client]
}

#[test]
fn ucmatose_makes_a_hundred_connections() {
    for side in many_connections("ucmatose -c 100") {
        assert!(side.stdout.contains("data transfers complete") && side.stdout.contains("return status 0"), "{side:?}");
    }
}

#[test]
fn cmtime_times_every_step() {
    let [_, client] = many_connections("cmtime -c 200");
    assert!(client.stdout.contains("disconnect") && !client.stdout.contains("error"), "{client:?}");
}

#[test]
fn mckey_reaches_a_group() {
    let fabric = Fabric::new();
    let line = "mckey -m 239.1.2.3 -b 127.0.0.1";
    let receiver = start(&fabric, line, "rdmacm-utils");
    // Both sides pause for three seconds after joining, and the receiver has its receives posted by then.
    let sender = start(&fabric, &format!("{line} -s"), "rdmacm-utils");
    for side in [sender.succeed(), receiver.succeed()] {
        assert!(side.stdout.contains("data transfers complete") && side.stderr.is_empty(), "{side:?}");
    }
}

#[test]
fn rdma_server_and_rdma_client_use_synchronous_ids() {
    for side in pair("rdma_server -s 127.0.0.1", "rdma_client -s 127.0.0.1", "rdmacm-utils") {
        assert!(side.stdout.contains("end 0"), "{side:?}");
    }
}

#[test]
fn rdma_xserver_and_rdma_xclient_use_the_default_xrc_domain() {
    for fabric in [Fabric::new(), Fabric::new().with_link("ib"), Fabric::on_two_hosts()] {
        let client = format!("rdma_xclient -c x -s {}", fabric.server_address());
        for side in check_pair(&fabric, "rdma_xserver -c x", &client, "rdmacm-utils") {
            assert!(side.stdout.contains("end 0"), "{side:?}");
        }
    }
}

fn perftest(program: &str) {
    let line = format!("{program} -R -F -n 200 -s 4096");
    let [_, client] = pair(&line, &format!("{line} 127.0.0.1"), "perftest");
    assert!(client.stdout.lines().any(|row| row.split_whitespace().take(2).eq(["4096", "200"])), "{client:?}");
}

#[test]
fn perftest_sends_through_rdma_cm() {
    perftest("ib_send_bw");
}

#[test]
fn perftest_writes_through_rdma_cm() {
    perftest("ib_write_bw");
}

#[test]
fn perftest_reads_through_rdma_cm() {
    perftest("ib_read_lat");
}

#[test]
fn qperf_connects_through_rdma_cm() {
    let fabric = Fabric::new();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let server = start(&fabric, &format!("qperf -lp {port}"), "qperf");
    assert!(eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok()), "{server}");
    let line = format!("qperf 127.0.0.1 -lp {port} -cm1 -t 1 rc_lat rc_rdma_write_bw");
    let client = start(&fabric, &line, "qperf").succeed_quietly();
    server.assert_quiet();
    assert!(client.stdout.contains("latency") && client.stdout.contains("bw  ="), "{client:?}");
}

#[test]
fn fio_writes_with_its_rdma_engine() {
    let line = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=8m --iodepth=4 --thread";
    let client = format!("{line} --rw=write --hostname=127.0.0.1 --verb=write");
    let [_, client] = pair(&format!("{line} --rw=read"), &client, "fio");
    assert!(client.stdout.contains("err= 0") && client.stdout.contains("io=8192KiB"), "{client:?}");
}
