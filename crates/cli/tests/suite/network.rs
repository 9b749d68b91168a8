//! The device and the host's network: loopback, and several fabrics on one host. `roce` lists the other C cases.

use crate::cm_clients::rping;
use crate::harness::{Fabric, Process, Side, eventually, is_root, require};
use crate::roce::run_case;

#[test]
fn local_only_outlasts_the_network() {
    run_case(&Fabric::on_two_hosts(), &["--local-only"], "network", "local_only_outlasts_the_network");
}

#[test]
fn a_congestion_mark_is_answered_with_a_cnp() {
    require("nft", "nftables");
    run_case(&Fabric::on_two_hosts(), &[], "network", "a_congestion_mark_is_answered_with_a_cnp");
}

fn start_rping(fabric: &Fabric, side: Side, flags: &[&str], arguments: &str) -> Process {
    require("rping", "rdmacm-utils");
    fabric.start_on(side, flags, &["rping", "-V"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>())
}

/// Runs a client again for as long as it finds nobody listening.
fn ping(start: impl Fn() -> Process) {
    let mut last = None;
    assert!(eventually(|| !last.insert(start().finish()).stderr.contains("Nobody listens")));
    assert!(last.as_ref().is_some_and(|client| client.stdout.contains("rdma-ping-19:")), "{last:?}");
}

#[test]
fn rping_runs_on_every_loopback_address_of_a_host_with_a_network() {
    let fabric = Fabric::on_two_hosts();
    for flags in [&[][..], &["--wire"]] {
        for address in ["127.0.0.1", "127.0.1.1", "::1"] {
            let server = start_rping(&fabric, Side::Server, flags, &format!("-s -a {address}"));
            ping(|| start_rping(&fabric, Side::Server, flags, &format!("-c -v -C 20 -a {address}")));
            server.succeed();
        }
    }
}

#[test]
fn rping_runs_over_link_local_ipv6() {
    let fabric = Fabric::on_two_hosts();
    fabric.hosts().administer(Side::Server, "ip address add fe80::1/64 dev eth0 nodad");
    rping(&fabric, "-a fe80::1%eth0");
}

#[test]
fn two_users_with_an_address_each_reach_another_host_and_each_other() {
    let (fabric, addresses) = (Fabric::on_two_hosts(), [Side::Server.ipv4(), "10.77.0.3"]);
    fabric.hosts().administer(Side::Server, &format!("ip address add {}/24 dev eth0", addresses[1]));
    // Where the test cannot change user, the two are only two fabrics.
    let as_user = |which: usize, arguments: String| {
        let mut command =
            fabric.hosts().command(Side::Server, (which == 0 && is_root()).then_some(65534), fabric.binary());
        command.args([
            "run",
            "--fabric",
            ["first", "second"][which],
            "--address",
            addresses[which],
            "--",
            "rping",
            "-V",
        ]);
        Process::start(fabric.prepare(command.args(arguments.split(' '))))
    };
    let servers = [0, 1].map(|which| as_user(which, format!("-s -P -a {}", addresses[which])));
    for address in addresses {
        ping(|| start_rping(&fabric, Side::Client, &[], &format!("-c -v -C 20 -a {address}")));
    }
    ping(|| as_user(1, format!("-c -v -C 20 -a {}", addresses[0])));
    assert!(servers.iter().all(|server| !server.has_ended() && !server.to_string().contains("4791")));
}

#[test]
fn a_listener_gets_the_port_when_another_fabric_lets_go() {
    let fabric = Fabric::on_two_hosts();
    let owner = start_rping(&fabric, Side::Server, &["--fabric", "earlier"], "-s");
    assert!(eventually(|| fabric.hosts().administer(Side::Server, "ss -uan").contains(":4791")));
    let server = start_rping(&fabric, Side::Server, &[], "-s -a 0.0.0.0");
    assert!(eventually(|| server.to_string().contains("hears this host only")), "{server}");
    drop(owner);
    ping(|| start_rping(&fabric, Side::Client, &[], &format!("-c -v -C 20 -a {}", Side::Server.ipv4())));
    server.succeed();
}

#[test]
fn fabrics_with_addresses_are_distinct_hosts_at_any_gid_index() {
    let fabric = Fabric::on_two_hosts();
    let start = |address: &str, line: &str| {
        fabric.start_on(Side::Server, &["--fabric", address, "--address", address], &Vec::from_iter(line.split(' ')))
    };
    let [first, second] = ["127.0.0.2", "127.0.0.3"];
    assert_ne!(start(first, "ibv_devices").succeed().stdout, start(second, "ibv_devices").succeed().stdout);
    let server = start(first, "ibv_ud_pingpong -g 0 -n 20 -s 512");
    assert!(eventually(|| crate::harness::is_listening(&server, 18515)), "{server}");
    let client = start(second, "ibv_ud_pingpong -g 0 -n 20 -s 512 127.0.0.1").succeed_quietly();
    assert!(
        client.stdout.contains("GID ::ffff:127.0.0.2") && client.stdout.contains("GID ::ffff:127.0.0.3"),
        "{client:?}"
    );
    server.succeed_quietly();
    require("fi_info", "libfabric-bin");
    assert!(start(first, "fi_info -p verbs").succeed_quietly().stdout.contains("soft0"));
}
