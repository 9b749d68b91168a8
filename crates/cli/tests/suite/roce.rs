//! RoCE v2 between two hosts.

use crate::c_programs::check_case;
use crate::clients::{check_perftest, check_pingpong, check_xsrq_pingpong};
use crate::cm_clients::{check_pair, rping};
use crate::harness::{Fabric, Link, Process, Side, compile, eventually, require};

/// Runs a C case with its initiator on one host and its target on the other.
pub fn run_case(fabric: &Fabric, flags: &[&str], program: &str, case: &str) {
    let mut command = fabric.hosts().command(Side::Client, None, fabric.binary());
    command.arg("run").args(flags).args(["--", &fabric.install(&compile(program)), case]);
    check_case(
        &Process::start(fabric.prepare(&mut command).env("TARGET_HOST", fabric.hosts().namespace(Side::Server)))
            .succeed(),
    );
}

macro_rules! cases {
    ($($program:ident: $($case:ident),+;)+) => {$($(
        #[test]
        fn $case() {
            run_case(&Fabric::on_two_hosts(), &[], stringify!($program), stringify!($case));
        }
    )+)+};
}

cases! {
    wire: seeded_transfers_arrive_whole_and_once, random_packets_touch_nothing_outside_the_region,
        a_queue_pair_takes_packets_only_from_its_peers_address, the_port_opens_only_for_another_host_or_datagrams,
        traffic_resumes_after_the_agents_are_killed, a_path_mtu_above_the_ports_fails_a_longer_message,
        a_synchronous_id_on_loopback_has_a_device_once_it_has_a_use;
    network: addresses_come_and_go_and_no_entry_moves,
        the_table_holds_256_addresses,
        only_a_host_without_other_addresses_has_loopback_gids,
        the_port_follows_its_interfaces_state_and_mtu,
        rtr_without_a_route_fails,
        a_connections_packets_have_its_traffic_class_and_are_ecn_capable,
        a_datagram_has_its_handles_traffic_class_and_flow_label,
        a_message_that_was_seen_is_acknowledged_though_its_receiver_is_killed,
        a_message_that_was_seen_is_acknowledged_though_the_agent_dies_with_its_receiver,
        a_write_completes_though_its_target_has_stopped_replying,
        a_write_completes_though_its_target_exits_at_once_and_the_agent_does_not_run,
        one_long_read_needs_one_responder_resource,
        a_uc_send_invalidates_a_window;
    crowds: the_first_run_that_the_kernel_refuses_is_sent_packet_by_packet,
        five_thousand_busy_connections_share_a_usual_socket_buffer,
        five_thousand_busy_connections_share_a_slow_and_lossy_cable,
        requests_wait_for_a_target_that_is_stopped;
    routes: an_absent_neighbour_fails_at_the_timeout,
        resolving_returns_at_once_and_ends_when_the_neighbour_is_known,
        the_route_decides_the_source_and_the_path_mtu,
        a_link_local_destination_is_reached_through_its_scope,
        an_id_hears_that_its_interface_has_a_new_hardware_address;
    transfers: every_opcode_moves_every_byte, scatter_lists_move_every_byte, the_wr_calls_move_inline_lists,
        a_sleeping_target_is_written_and_read;
    ordering: a_chain_runs_in_order_and_reports_only_signalled_requests, a_fenced_send_carries_what_the_read_before_it_fetched,
        a_send_without_a_receive_resumes_with_no_further_call_and_holds_back_what_follows,
        a_send_to_a_peer_not_yet_ready_is_retried_with_no_further_call, the_last_byte_of_a_write_lands_last;
    events: edge_triggered_epoll_misses_no_message, arming_for_solicited_events_ignores_other_messages,
        the_first_message_in_rtr_raises_an_event;
    failures: a_wrong_queue_pair_number_exceeds_the_retries, a_wrong_psn_exceeds_the_retries,
        a_send_without_a_receive_fails_when_rnr_retry_is_0, an_unknown_rkey_fails_both_sides,
        an_unknown_lkey_fails_locally, a_write_may_not_pass_the_end_of_the_region, a_read_needs_the_regions_flag,
        a_write_needs_the_queue_pairs_flag, an_atomic_must_be_aligned, a_receive_too_short_for_a_large_send_fails_both_sides,
        a_receive_with_an_unknown_lkey_fails_both_sides;
    unreliable: senders_that_take_turns_complete_receives_in_order;
    survival: no_write_lands_after_deregistration_returns, threads_may_share_a_queue_pair_and_a_cq;
}

#[test]
fn each_of_64_processes_gets_its_own_datagrams() {
    let fabric = Fabric::on_two_hosts();
    fabric.hosts().merge_on_receipt();
    run_case(&fabric, &[], "crowds", "each_of_64_processes_gets_its_own_datagrams");
}

#[test]
fn a_peer_on_the_same_host_adds_its_facts_to_a_failure_on_the_wire() {
    let fabric = Link::Roce.fabric();
    for case in [
        "a_refusal_is_explained_on_each_side_with_the_others_facts",
        "a_peer_that_never_gets_ready_exceeds_the_retries",
    ] {
        check_case(&fabric.start_case(&[], "failures", case).succeed());
    }
}

#[test]
fn an_xrc_receiver_passes_packets_on_to_the_queues_of_other_processes() {
    for make_fabric in [|| Link::Roce.fabric(), || Link::Roce.fabric().with_variable("DENY_CROSS_MEMORY", "1")] {
        for case in [
            "one_xrc_receiver_serves_the_queues_of_two_processes",
            "an_xrc_request_reaches_the_memory_and_the_receives_of_the_queues_process",
            "another_process_opens_an_xrc_receiver_connects_it_and_keeps_it_alive",
            "a_message_is_refused_as_soon_as_it_outgrows_a_forwarded_receive",
            "a_queue_of_another_xrc_domain_is_out_of_reach",
        ] {
            check_case(&make_fabric().start_case(&[], "shared_queues", case).succeed());
        }
    }
}

#[test]
fn local_only_gives_every_id_on_loopback_the_device() {
    let case = "a_synchronous_id_on_loopback_has_a_device_once_it_has_a_use";
    run_case(&Fabric::on_two_hosts(), &["--local-only"], "wire", case);
}

#[test]
fn local_only_keeps_the_port_closed() {
    run_case(&Fabric::on_two_hosts(), &["--local-only"], "wire", "the_port_opens_only_for_another_host_or_datagrams");
}

macro_rules! pairs {
    ($($check:ident: $($name:ident: $line:literal),+;)+) => {$($(
        #[test]
        fn $name() {
            $check(&Fabric::on_two_hosts(), $line);
        }
    )+)+};
}

pairs! {
    check_pingpong:
        rc_pingpong_runs: "ibv_rc_pingpong -g 1 -c -n 200",
        rc_pingpong_runs_on_events: "ibv_rc_pingpong -g 1 -c -n 200 -e",
        rc_pingpong_runs_over_link_local_ipv6: "ibv_rc_pingpong -g 0 -c -n 200",
        rc_pingpong_runs_over_ipv6: "ibv_rc_pingpong -g 2 -c -n 200 -N",
        uc_pingpong_runs: "ibv_uc_pingpong -g 1 -c -n 200",
        ud_pingpong_runs: "ibv_ud_pingpong -g 1 -c -n 200 -s 1024",
        srq_pingpong_runs: "ibv_srq_pingpong -g 1 -c -n 200";
    check_xsrq_pingpong:
        xsrq_pingpong_runs: "ibv_xsrq_pingpong -g 1";
    check_perftest:
        send_lat_runs: "ib_send_lat -F -n 200",
        send_bw_runs_at_all_sizes: "ib_send_bw -F -a -n 5",
        send_bw_runs_both_ways: "ib_send_bw -F -b -n 200",
        send_bw_runs_on_events_with_an_srq: "ib_send_bw -F -e --use-srq -n 600",
        send_bw_runs_on_uc: "ib_send_bw -F -c UC -s 4096 -n 200 --rate_limit 0.1 --rate_limit_type SW --burst_size 4",
        send_bw_runs_on_ud: "ib_send_bw -F -c UD -s 1024 -n 200 --rate_limit 0.1 --rate_limit_type SW --burst_size 4",
        write_lat_runs: "ib_write_lat -F -n 50",
        write_bw_runs_on_eight_queue_pairs: "ib_write_bw -F -q 8 -n 200",
        write_bw_runs_with_on_demand_paging: "ib_write_bw -F --odp -n 200",
        read_lat_runs: "ib_read_lat -F -n 200",
        read_bw_runs_at_all_sizes: "ib_read_bw -F -a -n 5",
        atomic_lat_runs: "ib_atomic_lat -F -n 200",
        atomic_bw_runs_both_ways: "ib_atomic_bw -F -b";
}

#[test]
fn rping_runs_over_both_families() {
    let fabric = Fabric::on_two_hosts();
    rping(&fabric, &format!("-S 20000 -a {}", Side::Server.ipv4()));
    rping(&fabric, &format!("-S 20000 -a {}", Side::Server.ipv6()));
}

#[test]
fn the_connection_managers_examples_run() {
    let (fabric, at) = (Fabric::on_two_hosts(), Side::Server.ipv4());
    let pairs = [
        ("ucmatose".to_owned(), format!("ucmatose -s {at}"), "return status 0"),
        ("udaddy".to_owned(), format!("udaddy -s {at}"), "return status 0"),
        ("rdma_server".to_owned(), format!("rdma_client -s {at}"), "end 0"),
        ("ib_write_bw -R -F -n 200".to_owned(), format!("ib_write_bw -R -F -n 200 {at}"), "65536"),
    ];
    for (server, client, proof) in pairs {
        let package = if server.starts_with("ib_") { "perftest" } else { "rdmacm-utils" };
        check_pair(&fabric, &server, &client, package)
            .iter()
            .for_each(|side| assert!(side.stdout.contains(proof), "{side:?}"));
    }
}

#[test]
fn mckey_reaches_a_group_on_the_other_host() {
    require("mckey", "rdmacm-utils");
    let fabric = Fabric::on_two_hosts();
    // Both sides pause for three seconds after joining, and the receiver has its receives posted by then.
    let sides = Side::BOTH.map(|side| {
        let words = ["mckey", "-m", "239.1.2.3", "-b", side.ipv4(), "-s"];
        fabric.start_on(side, &[], &words[..if side == Side::Client { 6 } else { 5 }])
    });
    for side in sides.map(Process::succeed) {
        assert!(side.stdout.contains("data transfers complete") && side.stderr.is_empty(), "{side:?}");
    }
}

#[test]
fn eight_processes_on_each_host_share_the_port() {
    let fabric = Fabric::on_two_hosts();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| check_perftest(&fabric, "ib_write_bw -F -n 300"));
        }
    });
}

fn survives_loss(percent: u32) {
    let fabric = Fabric::on_two_hosts();
    fabric.hosts().lose(percent);
    run_case(&fabric, &[], "wire", "seeded_transfers_arrive_whole_and_once");
    rping(&fabric, &format!("-S 20000 -a {}", Side::Server.ipv4()));
    assert!(fabric.hosts().lost_packets() > u64::from(percent) * 10);
}

#[test]
fn one_packet_in_a_hundred_may_be_lost() {
    survives_loss(1);
}

#[test]
fn one_packet_in_ten_may_be_lost() {
    survives_loss(10);
}

#[test]
fn tshark_and_scapy_accept_every_packet() {
    let fabric = Fabric::on_two_hosts();
    let file = fabric.home().join("roce.pcapng");
    let capture = fabric.hosts().capture(&file);
    rping(&fabric, &format!("-S 20000 -a {}", Side::Server.ipv4()));
    check_pingpong(&fabric, "ibv_ud_pingpong -g 1 -c -n 200 -s 61");
    check_perftest(&fabric, "ib_atomic_lat -F -n 20");
    capture.finish();

    let frames = |filter: &str| {
        let mut tshark = std::process::Command::new("tshark");
        // These guess at protocols inside a payload, and call it malformed when they guess wrong.
        tshark.args(
            ["rpcordma", "smb_direct", "iser", "nvme-rdma", "smc", "fcoib", "infiniband_sdp"]
                .iter()
                .flat_map(|name| ["--disable-protocol", name]),
        );
        Process::start(tshark.arg("-r").arg(&file).args(["-Y", filter])).succeed().stdout
    };
    let all = frames("!icmp && udp.dstport == 4791");
    for kind in [
        "ConnectRequest",
        "ConnectReply",
        "ReadyToUse",
        "DisconnectRequest",
        "RDMA Write Middle",
        "RDMA Read Response Last",
        "Atomic Acknowledge",
        "UD Send Only",
    ] {
        assert!(all.contains(kind), "no {kind} among:\n{all}");
    }
    assert_eq!(frames("!icmp && udp.dstport == 4791 && (_ws.malformed || !infiniband)"), "");
    let mut scapy = std::process::Command::new("/usr/bin/python3");
    let checked =
        Process::start(scapy.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/check_icrc.py")).arg(&file)).finish();
    assert_eq!(
        checked.stdout.trim(),
        all.lines().count().to_string(),
        "this test needs python3-scapy: {}",
        checked.stderr
    );
}

#[test]
fn wire_sends_one_hosts_traffic_through_the_protocol() {
    let fabric = Fabric::on_two_hosts();
    let datagrams = || {
        fabric
            .hosts()
            .administer(Side::Server, "awk '/^Udp: [0-9]/ { print $2 }' /proc/net/snmp")
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let server = fabric.rping_server(&["--wire"]);
    fabric.rping_client(&["--wire"], Some("50")).succeed();
    server.succeed();
    assert!(datagrams() > 50 * 4, "{}", datagrams());
}

#[test]
fn a_second_fabric_says_that_it_stays_local() {
    let fabric = Fabric::on_two_hosts();
    let listener = |flags| fabric.start_on(Side::Server, flags, &["rping", "-s"]);
    let _owner = listener(&[]);
    assert!(eventually(|| fabric.hosts().administer(Side::Server, "ss -uan").contains(":4791")));
    let other = listener(&["--fabric", "other"]);
    assert!(
        eventually(|| other.to_string().contains("another fabric has UDP port 4791")) && !other.has_ended(),
        "{other}"
    );
}

#[test]
fn bench_measures_between_hosts() {
    let fabric = Fabric::on_two_hosts();
    let bench = |side, words: &[&str]| Process::start(fabric.plain_on(side, fabric.binary()).arg("bench").args(words));
    let server = bench(Side::Server, &["--listen"]);
    assert!(eventually(|| server.to_string().contains("Listening") || server.has_ended()), "{server}");
    let report = bench(Side::Client, &[Side::Server.ipv4(), "--seconds", "0.2", "--json"]).succeed();
    assert!(report.stdout.contains("latency") && report.stderr.is_empty(), "{report:?}");
    server.succeed();
}
