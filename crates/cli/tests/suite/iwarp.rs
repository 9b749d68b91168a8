//! iWARP, on one host and between two.

use std::net::TcpListener;
use std::process::Command;

use crate::c_programs::{assert_lists_all, check_case};
use crate::cm_clients::{self, check_pair};
use crate::harness::{Fabric, Process, Side, compile, eventually, is_listening, require};

fn one_host() -> Fabric {
    Fabric::new().with_link("iwarp")
}

fn two_hosts() -> Fabric {
    Fabric::on_two_hosts().with_link("iwarp")
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn run_case(fabric: &Fabric, case: &str) {
    check_case(&fabric.start(&[&fabric.install(&compile("iwarp")), case]).succeed());
}

macro_rules! cases {
    ($($case:ident,)+) => {
        $(#[test]
        fn $case() {
            run_case(&two_hosts(), stringify!($case));
        })+

        #[test]
        fn every_case_is_listed() {
            assert_lists_all("iwarp", &[$(stringify!($case)),+]);
        }
    };
}

cases! {
    the_device_is_an_rnic_with_only_connections,
    private_data_has_its_true_length,
    a_reject_is_a_negative_errno,
    the_port_is_the_tcp_port,
    the_type_of_service_marks_the_tcp_connection,
    long_transfers_and_atomics_move_every_byte,
    a_read_needs_a_sink_that_the_peer_may_write,
    a_read_has_one_scatter_entry_and_a_send_no_immediate_data,
    a_send_without_a_receive_ends_the_connection,
    a_refused_read_fails_with_the_peers_reason,
    without_ready_to_receive_the_passive_side_waits_for_the_active,
    a_peer_that_closes_on_revision_2_is_asked_in_revision_1,
    silent_and_rubbish_peers_are_dropped_and_block_nobody,
    waiting_requests_take_at_most_half_of_the_descriptors,
    a_silent_server_is_unreachable,
    a_bad_crc_places_nothing_and_is_answered_with_a_terminate,
    a_peer_that_leaves_with_data_on_the_way_gets_no_line,
}

/// In `client`, `@` stands for the server's address. The client's output must hold `proof`.
fn check(fabric: &Fabric, server: &str, client: &str, proof: &str) {
    let (port, package) = (free_port(), if server.starts_with("ib_") { "perftest" } else { "rdmacm-utils" });
    let client = client.replace('@', &format!("{} -p {port}", fabric.server_address()));
    let [_, client] = check_pair(fabric, &format!("{server} -p {port}"), &client, package);
    assert!(client.stdout.contains(proof), "{client:?}");
}

fn perftest(fabric: &Fabric, line: &str, proof: &str) {
    check(fabric, &format!("{line} -R -F"), &format!("{line} -R -F @"), proof);
}

fn rping(fabric: &Fabric, flags: &str) {
    cm_clients::rping(fabric, &format!("{flags} -a {} -p {}", fabric.server_address(), free_port()));
}

/// Its writes carry immediate data and have no flow control, so on iWARP they end the connection if the server falls behind.
fn qperf(fabric: &Fabric) {
    require("qperf", "qperf");
    let port = free_port();
    let server = fabric.start(&["qperf", "-lp", &port.to_string()]);
    assert!(eventually(|| is_listening(&server, port)), "{server}");
    let line = format!("qperf {} -lp {port} -cm1 -t 1 rc_lat rc_rdma_read_bw", fabric.server_address());
    let client = fabric.start_on(Side::Client, &[], &line.split(' ').collect::<Vec<_>>()).succeed_quietly();
    server.assert_quiet();
    assert!(client.stdout.contains("latency") && client.stdout.contains("bw  ="), "{client:?}");
}

macro_rules! clients {
    ($($name:ident: $check:ident($($argument:literal),*);)+) => {
        mod on_one_host {$(
            #[test]
            fn $name() {
                super::$check(&super::one_host(), $($argument),*);
            }
        )+}

        mod between_two_hosts {$(
            #[test]
            fn $name() {
                super::$check(&super::two_hosts(), $($argument),*);
            }
        )+}
    };
}

clients! {
    rping_validates_its_data: rping("-S 65000");
    rping_readies_its_own_queue_pairs: rping("-q");
    ucmatose_sends_first_from_its_server: check("ucmatose -c 20", "ucmatose -c 20 -s @", "return status 0");
    rdma_server_serves_rdma_client: check("rdma_server", "rdma_client -s @", "end 0");
    send_lat_runs: perftest("ib_send_lat -n 100", "t_min");
    send_bw_runs: perftest("ib_send_bw -n 1000", "65536");
    write_bw_runs_both_ways: perftest("ib_write_bw -b -s 1048576 -n 50", "1048576");
    read_bw_runs_at_all_sizes: perftest("ib_read_bw -a -n 5", "8388608");
    atomic_bw_runs: perftest("ib_atomic_bw", "MsgRate");
    qperf_runs: qperf();
}

#[test]
fn rping_runs_over_ipv6() {
    let client = format!("rping -c -v -V -C 5 -a {}", Side::Server.ipv6());
    let [_, client] = check_pair(&two_hosts(), "rping -s -a ::", &client, "rdmacm-utils");
    assert!(client.stdout.contains("rdma-ping-4:"), "{client:?}");
}

#[test]
fn local_only_neither_listens_nor_connects_beyond_loopback() {
    let fabric = two_hosts();
    let server = fabric.start_on(Side::Server, &["--local-only"], &["rping", "-s", "-p", "7174"]);
    assert!(eventually(|| is_listening(&server, 7174)), "{server}");
    let client =
        |flags| fabric.start_on(Side::Client, flags, &["rping", "-c", "-C1", "-a", Side::Server.ipv4()]).finish();
    assert!(client(&[]).stderr.contains("Nobody listens"));
    assert!(client(&["--local-only"]).stderr.contains("--local-only keeps"));
}

#[test]
fn tshark_decodes_every_segment_and_finds_its_crc_good() {
    let fabric = two_hosts();
    let file = fabric.home().join("iwarp.pcapng");
    let capture = fabric.hosts().capture(&file);
    rping(&fabric, "-S 5001");
    perftest(&fabric, "ib_read_lat -n 5 -s 100000", "t_min");
    perftest(&fabric, "ib_atomic_lat -n 5", "t_min");
    capture.finish();

    let decode = |options: &[&str]| {
        let mut tshark = Command::new("tshark");
        // These guess at protocols inside a payload, and call it malformed when they guess wrong.
        tshark.args(["rpcordma", "smb_direct"].iter().flat_map(|name| ["--disable-protocol", name]));
        tshark.args(["-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.reassemble_out_of_order:TRUE"]);
        Process::start(tshark.arg("-r").arg(&file).args(options)).succeed().stdout
    };
    let all = decode(&["-O", "iwarp_mpa,iwarp_ddp_rdmap", "-Y", "iwarp_mpa"]);
    let opcodes = ["Send", "Write", "Read Request", "Read Response", "Atomic Request", "Atomic Response"];
    let frames = ["Request frame header", "Reply frame header"].map(str::to_owned);
    for kind in opcodes.map(|name| format!("OpCode: {name} (")).iter().chain(&frames) {
        assert!(all.contains(kind), "no {kind} was decoded");
    }
    assert_eq!(all.matches("(Good CRC32)").count(), all.matches("ULPDU length").count());
    // The capture's markers are datagrams from any port, which tshark may take for that port's protocol.
    assert_eq!(decode(&["-Y", "tcp && (_ws.malformed || iwarp_mpa.bad_length || (data && !iwarp_mpa))"]), "");
}
