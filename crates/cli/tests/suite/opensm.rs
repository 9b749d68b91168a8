//! Debian's opensm as the subnet's manager. `tests/ibsim` compares its forwarding tables with those that it makes under ibsim.

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Process, Subnet, eventually, require};

const UNMANAGED: &str = "--topology fat-tree:8 --manager none";

impl Subnet {
    /// Without periodic sweeps, only a trap tells it of a change. `-d 2` flushes its log.
    fn start_opensm(&self, node: &str, options: &str) -> Process {
        require("opensm", "opensm");
        self.start(node, &format!("opensm --sweep 0 -d 2 -f {node}.log {options}"))
    }

    fn bring_up(&self, options: &str) -> Process {
        let manager = self.start_opensm("host1", options);
        let is_up =
            || std::fs::read_to_string(self.fabric.home().join("host1.log")).is_ok_and(|log| log.contains("SUBNET UP"));
        assert!(eventually(|| is_up() || manager.has_ended()) && !manager.has_ended(), "{manager}");
        manager
    }

    fn lid(&self, node: &str) -> u16 {
        self.output(node, "ibstat").split("Base lid: ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    }

    /// For a client that can only succeed once its server listens.
    fn connect(&self, server: (&str, &str), client: (&str, &str), success: &str) {
        let server = self.start(server.0, server.1);
        self.comes_to_show(client.0, client.1, success);
        server.succeed_quietly();
    }
}

#[test]
fn ports_wait_for_opensm_whose_sa_then_serves_programs() {
    let subnet = Subnet::new(UNMANAGED, &[]);
    subnet.shows("host8", "ibstat", &["State: Initializing Physical state: LinkUp", "Base lid: 0"]);
    let _manager = subnet.bring_up("--qos --lmc 1");
    subnet.shows("host8", "ibstat", &["State: Active", "LMC: 1", &format!("SM lid: {}", subnet.lid("host1"))]);
    assert_eq!(subnet.output("host8", "saquery NR").matches("NodeRecord dump").count(), 8 + 6);
    subnet.shows("host8", "smpquery -D sl2vl 0", &["| 0| 1| 2| 3| 4| 5| 6| 7|"]);
    subnet.connect(
        ("host2", "rping -s -C 3 -a 127.0.0.1"),
        ("host8", "rping -c -v -V -C 3 -a 127.0.0.1"),
        "rdma-ping-2:",
    );
    let members = [("host3", ""), ("host7", " -s")]
        .map(|(node, role)| subnet.start(node, &format!("mckey -m 239.1.2.3 -b 127.0.0.1{role}")));
    members
        .map(Process::succeed_quietly)
        .iter()
        .for_each(|side| assert!(side.stdout.contains("data transfers complete"), "{side:?}"));
    let log = std::fs::read_to_string(subnet.fabric.home().join("host1.log")).unwrap();
    assert!(!log.contains("ERR"), "{log}");
}

#[test]
fn osmtest_accepts_opensms_answers() {
    let subnet = Subnet::new(UNMANAGED, &[]);
    let _manager = subnet.bring_up("");
    for flow in ["c", "v", "e", "m"] {
        subnet.shows("host2", &format!("osmtest -f {flow} -l osmtest.log"), &["\" PASS"]);
    }
}

#[test]
fn a_transfer_outlasts_a_cable_on_its_path() {
    require("ib_write_bw", "perftest");
    let subnet = Subnet::new(UNMANAGED, &[]);
    let _manager = subnet.bring_up("");
    let uplink = || {
        subnet.softfabric("topology host3 host8").stdout.lines().nth(1).unwrap()["\"leaf2\"[".len()..][..1].to_owned()
    };
    let (old, leaf) = (
        uplink(),
        subnet
            .output("host3", "smpquery -D portinfo 0,1")
            .split("Lid: ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .to_owned(),
    );
    let sent = |port: &str| subnet.counter("host4", &format!("{leaf} {port}"), "PortXmitData");
    let sides = subnet.start_pair(["host8", "host3"], "ib_write_bw -F --qp-timeout 20 --run_infinitely");
    assert!(eventually(|| sent(&old) != 0), "{}", sides[1]);
    subnet.fault(&format!("cable-pull leaf2:{old}"));
    let new = if old == "3" { "4" } else { "3" };
    assert!(eventually(|| subnet.softfabric("topology host3 host8").status.success() && uplink() == new));
    assert!(
        eventually(|| subnet.start("host4", &format!("perfquery -x {leaf} {new}")).finish().status.success()
            && sent(new) > 1 << 20),
        "{}",
        sides[1]
    );
    sides.iter().for_each(|side| assert!(!side.has_ended(), "{side}"));
    sides.iter().for_each(Process::assert_quiet);
}

#[test]
fn partitions_conf_keeps_two_limited_members_apart() {
    let partitions =
        "Default=0x7fff: ALL=limited, SELF=full;\nStorage=0x10: 0x0253460000000200=full, 0x0253460000000300;\n";
    let subnet = Subnet::new(UNMANAGED, &[("partitions.conf", partitions)]);
    let _manager = subnet.bring_up("-P partitions.conf");
    subnet.shows("host3", "smpquery -D pkeys 0", &["0: 0x7fff 0x0010 0x0000"]);
    subnet.pair(["host2", "host3"], "ib_write_lat -F -n 20 --pkey_index 1");
    let [_server, client] = subnet.start_pair(["host2", "host3"], "ib_write_bw -F -n 20");
    assert!(client.finish().stderr.contains("has P_Key 0x7fff and was sent 0x7fff: both are limited members"));
    let _listener = subnet.start("host2", "rping -s -a 127.0.0.1");
    let is_refused = || {
        subnet.start("host3", "rping -c -C 1 -a 127.0.0.1").finish().stderr.contains("both ports are limited members")
    };
    assert!(eventually(is_refused));
}

#[test]
fn a_manager_hands_over_to_one_of_higher_priority() {
    let subnet = Subnet::new(UNMANAGED, &[("keyed.conf", "m_key 0x1234\nm_key_protection_level 2\n")]);
    let _first = subnet.bring_up("-F keyed.conf -p 1");
    assert!(!subnet.start("host4", "smpquery -t 50 -D portinfo 0").finish().status.success());
    let (lid, _second) = (subnet.lid("host8"), subnet.start_opensm("host8", "-F keyed.conf -p 9"));
    subnet.comes_to_show("host4", "sminfo -y 0x1234", &format!("sm lid {lid} sm guid 0x253460000000800"));
    subnet.comes_to_show("host4", &format!("sminfo -y 0x1234 {}", subnet.lid("host1")), "SMINFO_STANDBY");
}

#[test]
fn the_built_in_manager_makes_way_for_opensm_and_returns() {
    let subnet = Subnet::new("", &[]);
    let manager = subnet.bring_up("");
    subnet.shows("newcomer", "ibstat", &["State: Active", "SM lid: 2"]);
    subnet.pair(["newcomer", "host1"], "ibv_rc_pingpong -n 20");
    let _holder = subnet.start("newcomer", "ibping -S");
    subnet.comes_to_show("host1", &format!("ibping -f -c 1 {}", subnet.lid("newcomer")), " 1 received");
    kill_process(Pid::from_raw(manager.id() as i32).unwrap(), Signal::KILL).unwrap();
    subnet.comes_to_show("newcomer", "sminfo", "sm lid 1 ");
    subnet.pair(["newcomer", "host1"], "ibv_rc_pingpong -n 20");
}
