//! `--devices` and `--device`, and the faults of one device or port.

use crate::c_programs::check_case;
use crate::harness::{Fabric, Hosts, Link, Side, eventually, require};

const TWO: &[&str] = &["--devices=2"];
const ONE_HOST_AND_WIRE: [Link; 2] = [Link::OneHost, Link::Roce];

macro_rules! cases {
    ($($program:ident::$case:ident on $links:expr, $flags:expr;)+) => {$(
        #[test]
        fn $case() {
            for link in $links {
                println!("on {link:?}");
                check_case(&link.fabric().start_case($flags, stringify!($program), stringify!($case)).succeed());
            }
        }
    )+};
}

cases! {
    devices::two_devices_differ_and_reach_each_other on Link::WITHOUT_CM, TWO;
    devices::the_objects_of_one_device_fail_on_another on [Link::OneHost], TWO;
    devices::a_queue_pair_is_not_at_another_devices_gid on [Link::OneHost], TWO;
    devices::one_device_of_two_loses_its_port on Link::WITHOUT_CM, TWO;
    devices::one_port_of_two_goes_down on ONE_HOST_AND_WIRE, &["--device=ports=2"];
    devices::a_device_is_removed_and_returns on Link::WITHOUT_CM, TWO;
    devices::a_port_follows_its_schedule on [Link::OneHost], &["--devices=2", "--fault=soft1/port-down@2s..3s"];
    devices_by_address::a_wildcard_listener_hears_every_device on [Link::OneHost, Link::Roce, Link::Iwarp], TWO;
    devices_by_address::only_the_ids_of_a_removed_device_hear_of_it on ONE_HOST_AND_WIRE, TWO;
}

#[test]
fn each_device_has_its_own_name_link_ports_and_card_in_every_tool() {
    require("ibstat", "infiniband-diags");
    require("rdma", "iproute2");
    let flags = ["--device=name=mlx5_0,link=ib", "--device=name=irdma0,ports=2,card=e810", "--device=link=iwarp"];
    let fabric = Fabric::new();
    for (script, expected) in [
        ("ls /sys/class/infiniband /sys/class/infiniband/irdma0/ports | grep -v :", "irdma0 mlx5_0 soft2 1 2"),
        ("cat /sys/class/infiniband/*/node_guid | sort -u | wc -l", "3"),
        (
            "ibv_devinfo | awk '/hca_id|transport|link_layer/ {print $2}'",
            "mlx5_0 InfiniBand InfiniBand irdma0 InfiniBand Ethernet Ethernet soft2 iWARP Ethernet",
        ),
        ("ibv_devinfo -v | awk '/max_sge:/ {print $2}'", "32 6 32"),
        ("PATH=$PATH:/usr/sbin rdma link | cut -d' ' -f2", "mlx5_0/1 irdma0/1 irdma0/2 soft2/1"),
        ("/usr/sbin/ibstat mlx5_0 | awk '/State|Link layer/ {print $NF}'", "Active InfiniBand"),
    ] {
        let output = fabric.start_on(Side::Server, &flags, &["sh", "-c", script]).succeed_quietly().stdout;
        assert_eq!(Vec::from_iter(output.split_whitespace()).join(" "), expected, "{script}");
    }
}

#[test]
fn a_device_has_the_addresses_of_its_interface_and_carries_the_connections_to_them() {
    let fabric =
        Fabric::on_two_hosts().with_variable("SOFTFABRIC_DEVICE", "name=inner,interface=lo;name=outer,interface=eth0");
    let script = "cat /sys/class/infiniband/outer/ports/1/gid_attrs/ndevs/1";
    assert_eq!(fabric.start(&["sh", "-c", script]).succeed().stdout.trim(), Hosts::INTERFACE);
    let server = fabric.start(&["rping", "-s", "-S", "3000"]);
    assert!(eventually(|| fabric.status().to_string().contains(":7174") || server.has_ended()), "{server}");
    let _client = fabric.start_on(Side::Client, &[], &["rping", "-c", "-V", "-a", Side::Server.ipv4(), "-S", "3000"]);
    let messages = |device: &str| {
        let status = fabric.status();
        let of_device = status["processes"].as_array().unwrap().iter().filter(|process| process["device"] == device);
        of_device.map(|process| process["counters"]["messages"].as_u64().unwrap()).sum::<u64>()
    };
    assert!(eventually(|| messages("outer") > 20 || server.has_ended()), "{server}");
    assert!(messages("inner") == 0 && !server.has_ended(), "{server}");
}

#[test]
fn ucx_sends_checked_bytes_over_two_rails() {
    require("io_demo", "ucx-utils");
    let fabric = Fabric::new().with_variable("SOFTFABRIC_DEVICES", "2").with_variable("UCX_TLS", "rc_v,ud_v");
    let fabric = fabric.with_variable("UCX_MAX_RNDV_RAILS", "2").with_variable("UCX_SOCKADDR_TLS_PRIORITY", "rdmacm");
    let common = ["io_demo", "-p", "1337", "-d", "500000:600000", "-q"];
    let server = fabric.start(&common);
    assert!(eventually(|| fabric.status().to_string().contains(":1337") || server.has_ended()), "{server}");
    fabric.start(&[&common[..], &["-i", "40", "-o", "read,write", "127.0.0.1"]].concat()).succeed_quietly();
    let status = fabric.status();
    let bytes =
        status["processes"].as_array().unwrap().iter().map(|process| process["counters"]["bytes"].as_u64().unwrap());
    assert_eq!(bytes.filter(|&bytes| bytes > 1_000_000).count(), 2, "{status}");
}

#[test]
fn a_mistake_in_a_description_is_named_before_the_program_starts() {
    let fabric = Fabric::new();
    for (flags, complaint) in [
        (&["--device=name=a", "--device=name=a"][..], "two devices are named a"),
        (&["--device=interface=absent0"], "absent0, but this host has only"),
        (&["--devices=17"], "16"),
        (&["--fault=soft1/port-down@1s"], "soft1, but the devices and ports are soft0"),
        (&["--fault=port-down@5s..2s"], "column"),
    ] {
        let run = fabric.start_on(Side::Server, flags, &["echo", "started"]).finish();
        assert!(!run.status.success() && run.stdout.is_empty() && run.stderr.contains(complaint), "{run:?}");
    }
}
