//! The device's files under `/sys` and `/dev`, as ordinary tools see them.

use crate::harness::{Fabric, Hosts, Process, Side};

const DEVICE: &str = "/sys/class/infiniband/soft0";

fn shell(fabric: &Fabric, side: Side, script: &str) -> String {
    let finished = fabric.start_on(side, &[], &["sh", "-ec", &format!("cd {DEVICE}; {script}")]).succeed();
    assert_eq!(finished.stderr, "");
    finished.stdout
}

#[test]
fn each_host_shows_its_own_interface_and_addresses() {
    let fabric = Fabric::on_two_hosts();
    for (side, last) in [(Side::Server, 1), (Side::Client, 2)] {
        let script =
            format!("ls device/net; cat {DEVICE}/ports/1/gid_attrs/ndevs/1 ports/1/gid_attrs/types/1 ports/1/gids/1");
        let expected = format!("{0}\n{0}\nRoCE v2\n0000:0000:0000:0000:0000:ffff:0a4d:000{last}\n", Hosts::INTERFACE);
        assert_eq!(shell(&fabric, side, &script), expected);
    }
}

#[test]
fn the_files_agree_with_verbs_on_each_link() {
    for (link, kind, layer) in
        [("roce", "1: CA", "Ethernet"), ("iwarp", "4: RNIC", "Ethernet"), ("ib", "1: CA", "InfiniBand")]
    {
        let fabric = Fabric::new().with_link(link);
        let script =
            "cat node_type ports/1/link_layer ports/1/state node_guid; printf '%d\n' $(cat ports/1/lid); ibv_devinfo";
        let output = shell(&fabric, Side::Server, script);
        let lines: Vec<_> = output.lines().collect();
        assert_eq!(lines[..3], [kind, layer, "4: ACTIVE"]);
        let of_verbs = |label| lines.iter().find_map(|line| Some(line.trim().strip_prefix(label)?.trim()));
        assert_eq!((of_verbs("node_guid:"), of_verbs("port_lid:")), (Some(lines[3]), Some(lines[4])), "{output}");
    }
}

#[test]
fn listings_tests_and_python_find_the_device_and_nothing_else_changes() {
    let fabric = Fabric::new();
    let script = "ls -l /dev/infiniband /sys/class/infiniband_verbs/ >/dev/null; test -c /dev/infiniband/uverbs0 -a -w /dev/infiniband/rdma_cm
        find -L /sys/class/infiniband -maxdepth 2 -name fw_ver
        /usr/bin/python3 -c 'import glob; print(*glob.glob(\"/sys/class/infiniband/*/ports/*\"))'
        test ! -e /sys/class/infiniband/other -a ! -e /sys/class/infinibandage -a -d /sys/class/net";
    assert_eq!(shell(&fabric, Side::Server, script), format!("{DEVICE}/fw_ver\n{DEVICE}/ports/1\n"));
    assert!(!Process::start(fabric.plain("test").args(["-e", DEVICE])).finish().status.success());
}

#[test]
fn a_program_makes_its_tree_again_if_that_is_removed() {
    let script = format!("rm -r \"${{LD_PRELOAD%/*}}/devices\"; read -r state <{DEVICE}/ports/1/state; echo $state");
    assert_eq!(shell(&Fabric::new(), Side::Server, &script), "4: ACTIVE\n");
}

#[test]
fn a_link_is_named_in_any_letter_case() {
    let fabric = Fabric::new();
    let files = ["cat", &format!("{DEVICE}/node_type"), &format!("{DEVICE}/ports/1/link_layer")];
    for (link, expected) in
        [("InfiniBand", "1: CA\nInfiniBand\n"), ("iWARP", "4: RNIC\nEthernet\n"), ("RoCE", "1: CA\nEthernet\n")]
    {
        assert_eq!(fabric.start_on(Side::Server, &["--link", link], &files).succeed().stdout, expected);
    }
}
