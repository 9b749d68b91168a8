//! The tools with which an administrator looks at a device: `rdma`, `ibstat`, `lstopo` and Prometheus's node exporter.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::harness::{Fabric, Finished, Hosts, Link, Process, Side, eventually, require};

fn shell(fabric: &Fabric, script: &str) -> String {
    require("rdma", "iproute2");
    let finished = fabric.start(&["sh", "-ec", script]).succeed();
    assert_eq!(finished.stderr, "");
    finished.stdout
}

fn rdma(fabric: &Fabric, words: &str) -> Vec<serde_json::Value> {
    serde_json::from_str(&shell(fabric, &format!("rdma -j -d {words}"))).unwrap()
}

#[test]
fn rdma_shows_the_device_its_link_and_the_system() {
    for (link, protocol) in [(Link::Roce, "roce"), (Link::Iwarp, "iw"), (Link::InfiniBand, "ib")] {
        let fabric = link.fabric();
        let (device, port) = (&rdma(&fabric, "dev")[0], &rdma(&fabric, "link show soft0/1")[0]);
        let guid = shell(&fabric, "cat /sys/class/infiniband/soft0/node_guid");
        assert_eq!([&device["ifname"], &device["node_guid"], &port["state"]], ["soft0", guid.trim(), "ACTIVE"]);
        assert_eq!(device["node_type"], if protocol == "iw" { "rnic" } else { "ca" });
        assert_eq!(port["netdev"].as_str(), (link != Link::InfiniBand).then_some(Hosts::INTERFACE));
        assert_eq!(port["lid"].is_u64(), link == Link::InfiniBand);
        assert!(shell(&fabric, "rdma system").contains("netns shared"));
    }
}

#[test]
fn rdma_cannot_change_anything() {
    let fabric = Fabric::new();
    let Finished { status, stderr, .. } = fabric.start(&["rdma", "dev", "set", "soft0", "name", "other"]).finish();
    assert!(!status.success() && stderr.contains("not supported"), "{stderr}");
}

#[test]
fn rdma_lists_a_running_programs_objects_and_counts_its_traffic() {
    let fabric = Fabric::new();
    let server = fabric.rping_server(&[]);
    let client = fabric.rping_client(&[], None);
    assert!(eventually(|| rdma(&fabric, "statistic show")[0]["bytes"].as_u64() > Some(0)));

    let of = |process: &Process, kind: &str| -> Vec<_> {
        rdma(&fabric, &format!("resource show {kind}")).into_iter().filter(|it| it["pid"] == process.id()).collect()
    };
    let (own, peer) = (&of(&server, "qp")[0], &of(&client, "qp")[0]);
    assert_eq!([&own["state"], &own["type"], &own["comm"]], ["RTS", "RC", "rping"]);
    assert_eq!(own["rqpn"], peer["lqpn"]);
    let ids = of(&server, "cm_id");
    assert_eq!([&ids[0]["state"], &ids[0]["src-addr"], &ids[1]["state"]], ["LISTEN", "127.0.0.1:7174", "CONNECT"]);
    assert_eq!(ids[1]["lqpn"], own["lqpn"]);
    assert_eq!(of(&client, "cq")[0]["users"], 2);
    let region = of(&client, "mr").into_iter().find(|region| region["mrlen"] == 3000).unwrap();
    assert!(of(&client, "pd").iter().any(|domain| domain["pdn"] == region["pdn"]));
    assert_eq!(rdma(&fabric, "resource")[0]["qp"], 2);
    let one = shell(&fabric, &format!("rdma resource show qp link soft0/1 lqpn {}", own["lqpn"]));
    assert!(one.lines().count() == 1 && one.contains(&format!("pid {}", server.id())), "{one}");
}

#[test]
fn a_list_that_overfills_the_socket_arrives_whole() {
    let fabric = Fabric::new();
    let script = "import subprocess, pyverbs.device as d, pyverbs.pd as p
context = d.Context(name='soft0'); domains = [p.PD(context) for _ in range(6000)]
print(subprocess.check_output(['rdma', 'resource', 'show', 'pd']).count(b'pdn'))";
    assert_eq!(fabric.start(&["/usr/bin/python3", "-c", script]).succeed().stdout, "6000\n");
}

#[test]
fn every_view_follows_the_ports_state() {
    require("ibstat", "infiniband-diags");
    let fabric = Fabric::new();
    let _server = fabric.rping_server(&[]);
    for (fault, words) in [
        ("port-down", ["1: DOWN", "state DOWN", "State: Down"]),
        ("port-up", ["4: ACTIVE", "state ACTIVE", "State: Active"]),
    ] {
        fabric.tool(&["fault", fault]).succeed();
        let seen = shell(&fabric, "cat /sys/class/infiniband/soft0/ports/1/state; rdma link; /usr/sbin/ibstat");
        assert!(words.iter().all(|words| seen.contains(words)), "{seen}");
    }
}

#[test]
fn a_program_that_keeps_running_sees_a_new_address() {
    let fabric = Fabric::on_two_hosts();
    let script = "while :; do for file in /sys/class/infiniband/soft0/ports/1/gids/*; do
        read -r gid <$file; case $gid in *0a4d:0063) exit;; esac; done; echo absent; done";
    let watcher = fabric.start(&["sh", "-c", script]);
    assert!(eventually(|| !watcher.stdout().is_empty()));
    fabric.hosts().administer(Side::Server, &format!("ip address add 10.77.0.99/24 dev {}", Hosts::INTERFACE));
    watcher.succeed();
}

#[test]
fn the_device_is_found_from_its_class_its_interface_and_the_c_librarys_other_calls() {
    let fabric = Fabric::on_two_hosts();
    let script = format!(
        "ls /sys/class | grep -x -e infiniband -e net; ls /sys/class/net/{}/device/infiniband; stat -f /dev/infiniband >/dev/null",
        Hosts::INTERFACE
    );
    assert_eq!(shell(&fabric, &script), "infiniband\nnet\nsoft0\n");
    crate::c_programs::check_case(
        &fabric.start_case(&[], "paths", "glob_scandirat_and_freopen_find_the_device").succeed(),
    );
}

#[test]
fn lstopo_shows_the_device() {
    require("lstopo-no-graphics", "hwloc-nox");
    let seen = Fabric::new().start(&["lstopo-no-graphics"]).succeed().stdout;
    assert!(seen.contains("OpenFabrics \"soft0\""), "{seen}");
}

#[test]
fn the_counters_count_and_an_open_one_stays_current() {
    for link in [Link::OneHost, Link::Roce] {
        for case in [
            "an_open_file_stays_current_and_its_thread_ends_with_it",
            "a_message_without_a_receive_is_counted",
            "each_timeout_is_counted",
            "a_refusal_is_counted_on_both_sides",
            "a_port_that_goes_down_is_counted",
        ] {
            link.fabric().start_case(&[], "counters", case).succeed();
        }
    }
    let faults = ["--fault=loss=3%", "--fault=duplicate=3%"];
    Link::Roce.fabric().start_case(&faults, "counters", "packets_out_of_sequence_are_counted").succeed();
}

#[test]
fn the_node_exporter_reports_rising_counters() {
    require("prometheus-node-exporter", "prometheus-node-exporter");
    let fabric = Fabric::new();
    fabric.tool(&["sysfs", "--once", "sys"]).succeed();
    let _copier = fabric.tool(&["sysfs", "sys"]);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = ["--collector.disable-defaults", "--collector.infiniband", "--path.sysfs=sys"];
    let _exporter = Process::start(
        fabric.plain("prometheus-node-exporter").args(flags).arg(format!("--web.listen-address={address}")),
    );
    let sent = || {
        let (mut stream, mut page) = (TcpStream::connect(address).ok()?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut page)).ok()?;
        let name = "node_infiniband_port_data_transmitted_bytes_total{device=\"soft0\",port=\"1\"} ";
        page.lines().find_map(|line| line.strip_prefix(name)?.parse::<f64>().ok())
    };
    assert!(eventually(|| sent() == Some(0.0)));
    let _programs = (fabric.rping_server(&[]), fabric.rping_client(&[], None));
    assert!(eventually(|| sent() > Some(0.0)));
    let earlier = sent();
    assert!(eventually(|| sent() > earlier));
}

#[test]
fn sysfs_follows_the_link_and_spares_a_directory_with_other_files() {
    let fabric = Fabric::new();
    for (link, has_mads) in [("ib", true), ("roce", false)] {
        fabric.tool(&["sysfs", "--once", "--link", link, "sys"]).succeed();
        assert_eq!(fabric.home().join("sys/class/infiniband_mad").exists(), has_mads);
    }
    assert_eq!(fs::read_to_string(fabric.home().join("sys/class/infiniband/soft0/device/numa_node")).unwrap(), "-1\n");
    assert!(fabric.home().join("sys/class/net/lo").exists());
    assert!(fabric.tool(&["sysfs", "--once", "."]).finish().stderr.contains("holds other files"));
}
