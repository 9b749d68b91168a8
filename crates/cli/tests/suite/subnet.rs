//! Topologies, their faults and their pictures under the built-in manager, and the cases of `subnet.c`.

use crate::c_programs::{assert_lists_all, check_case};
use crate::harness::{Fabric, Process, Subnet, compile, require};

/// Each adapter has a port on each of two switches.
const DUAL_RAIL: &str = r#"Switch 4 "left"
[1] "alpha"[1]
[2] "beta"[1]
[3] "right"[3]

Switch 4 "right"
[1] "alpha"[2]
[2] "beta"[2]

Hca 2 "alpha"
Hca 2 "beta"
"#;

const DISCOVERED: &str = r#"#
# Initiated from node 0002c90300000020 port 0002c90300000021

vendid=0x2c9
devid=0xc738
sysimgguid=0x2c90200000009
switchguid=0x2c90200000001(2c90200000001)
Switch	8 "S-0002c90200000001"		# "MF0;edge:SX6036/U1" enhanced port 0 lid 40 lmc 0
[1]	"H-0002c90300000010"[1](2c90300000011) 		# "alpha mlx5_0" lid 16 4xFDR10
[2]	"H-0002c90300000020"[1](2c90300000021) 		# "beta mlx4_0" lid 7 1xDDR
[7]	"H-0002c90300000030"[1](2c90300000031) 		# "alpha mlx5_1" lid 9 2xHDR

vendid=0x2c9
devid=0x1003
sysimgguid=0x2c90300000013
caguid=0x2c90300000010
Ca	1 "H-0002c90300000010"		# "alpha mlx5_0"
[1](2c90300000011) 	"S-0002c90200000001"[1]		# lid 16 lmc 2 "MF0;edge:SX6036/U1" lid 40 4xFDR10

vendid=0x2c9
devid=0x101b
sysimgguid=0x2c90300000013
caguid=0x2c90300000030
Ca	1 "H-0002c90300000030"		# "alpha mlx5_1"
[1](2c90300000031) 	"S-0002c90200000001"[7]		# lid 9 lmc 0 "MF0;edge:SX6036/U1" lid 40 2xHDR

vendid=0x2c9
devid=0x1003
sysimgguid=0x2c90300000020
caguid=0x2c90300000020
Ca	2 "H-0002c90300000020"		# "beta mlx4_0"
[1](2c90300000021) 	"S-0002c90200000001"[2]		# lid 7 lmc 0 "MF0;edge:SX6036/U1" lid 40 1xDDR
"#;

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')));
    lines.sort_unstable();
    lines
}

#[test]
fn ibnetdiscover_gives_back_the_file_in_each_of_its_forms() {
    let subnet = Subnet::new("--topology clean", &[("clean", DISCOVERED)]);
    let discover =
        |flags: &str, options: &str| subnet.start(flags, &format!("ibnetdiscover {options}")).succeed_quietly().stdout;
    assert_eq!(sorted_lines(&discover("host", "")), sorted_lines(DISCOVERED));
    for options in ["-g", "-f", "-p"] {
        let printed = discover("host", options);
        let utf16 = format!("\u{feff}{}", printed.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>();
        std::fs::write(subnet.fabric.home().join("saved"), utf16).unwrap();
        let again = discover(&format!("beta --topology saved --fabric {}{options}", subnet.fabric.name()), options);
        // The list has no vendor, without which the tool does not ask whether a link of QDR's rate is FDR10.
        let cabled = |text: &str| {
            Vec::from_iter(
                sorted_lines(&text.replace("FDR10", "QDR"))
                    .into_iter()
                    .filter(|line| line.contains(['(', '=']))
                    .map(str::to_owned),
            )
        };
        assert_eq!(cabled(&again), cabled(&printed), "{options}");
    }
}

#[test]
fn a_node_is_a_host_with_all_its_adapters_or_one_of_them() {
    let subnet = Subnet::new("--topology file", &[("file", DISCOVERED)]);
    assert_eq!(
        ["host", "alpha", "0x2c90300000030"].map(|node| subnet.output(node, "ibstat -l")),
        ["mlx4_0", "mlx5_0 mlx5_1", "mlx5_1"]
    );
    subnet.shows(
        "alpha",
        "ibstat mlx5_0",
        &["Node GUID: 0x0002c90300000010", "Rate: 40", "Base lid: 16 LMC: 2 SM lid: 40"],
    );
    subnet.shows(
        "beta",
        "ibv_devinfo -v",
        &["phys_port_cnt: 2", "active_width: 1X (1) active_speed: 5.0 Gbps (2)", "PORT_DOWN"],
    );
    subnet.shows("beta", "saquery --src-to-dst 7:18", &["dlid 18 slid 7", "rate 0x85"]);
    subnet.pair(["alpha", "beta"], "ib_send_lat -F -n 20");
}

#[test]
fn a_mistake_is_refused_before_the_program_starts() {
    let subnet =
        Subnet::new("--topology file", &[("file", DISCOVERED), ("short", &DISCOVERED[..600]), ("other", DUAL_RAIL)]);
    for (flags, complaint) in [
        ("host --topology short --fabric unused", "the topology short: line "),
        ("host --topology absent --fabric unused", "No such file"),
        ("host --topology /dev/zero --fabric unused", "above the limit of 64 MiB"),
        ("host --topology fat-tree:40001 --fabric unused", "1 to 40000 adapters"),
        ("host --topology other", "runs on another topology"),
        ("host --manager none", "already runs with --manager builtin"),
        ("gamma", "no adapter or host \"gamma\""),
        ("alpha --devices 3", "more devices are described than the 2"),
    ] {
        let run = subnet.start(flags, "true").finish();
        assert!(run.status.code() == Some(125) && run.stderr.contains(complaint), "{flags}: {run:?}");
    }
}

#[test]
fn both_ends_and_every_tool_agree_on_a_fault() {
    let subnet = Subnet::new("--topology fat-tree:4", &[]);
    let shows = |node, line: &str, facts: &[&str]| subnet.shows(node, line, facts);
    assert_eq!(
        subnet.fault("cable-pull host2"),
        "the cable from port 1 of \"host2 soft0\" to port 2 of switch \"leaf1\" is pulled\n"
    );
    shows("host2", "ibstat", &["State: Down Physical state: Polling"]);
    shows("host2", "cat /sys/class/infiniband/soft0/ports/1/counters/link_downed", &["1"]);
    shows("host1", "iblinkinfo", &["5 2[ ] ==( Down/ Polling)"]);
    assert!(!subnet.output("host1", "saquery NR").contains("host2"));
    subnet.fault("cable-restore");

    subnet.fault("link-degrade leaf1:2 1xSDR");
    shows("host2", "ibstatus", &["rate: 2.5 Gb/sec (1X SDR)", "4: ACTIVE"]);
    shows(
        "host1",
        "iblinkinfo",
        &["5 2[ ] ==( 1X 2.5 Gbps Active/ LinkUp)==> 2 1[ ] \"host2 soft0\" (Could be 4X Could be 25.78125 Gbps)"],
    );
    shows("host1", "saquery --src-to-dst 1:2", &["rate 0x82"]);

    subnet.fault("port-errors host3 symbol_error=70000");
    shows("host3", "cat /sys/class/infiniband/soft0/ports/1/counters/symbol_error", &["70000"]);
    let errors = subnet.start("host1", "ibqueryerrors").finish().stdout;
    assert!(
        errors.contains("[SymbolErrorCounter == 65535]") && errors.contains("[LinkDownedCounter == 2]"),
        "{errors}"
    );

    subnet.fault("switch-kill spine1");
    assert!(!subnet.output("host1", "ibswitches").contains("spine1"));
    subnet.pair(["host1", "host4"], "ib_write_lat -F -n 20");
    subnet.fault("switch-restore spine1");
    shows("host1", "ibswitches", &["spine1"]);

    for (words, complaint) in [
        ("cable-pull leaf1", "name its port"),
        ("cable-pull leaf", "fits 2 nodes"),
        ("cable-pull leaf1:9", "no port 9"),
        ("link-degrade host1 3x", "no width"),
    ] {
        assert!(subnet.softfabric(&format!("fault {words}")).stderr.contains(complaint), "{words}");
    }
}

#[test]
fn ibportstate_and_port_down_change_the_link() {
    let subnet = Subnet::new("--topology file", &[("file", DISCOVERED)]);
    subnet.output("beta", "ibportstate 40 7 disable");
    subnet.shows("beta", "iblinkinfo", &["40 7[ ] ==( Down/Disabled)"]);
    subnet.shows("alpha", "ibstat mlx5_1", &["State: Down"]);
    subnet.output("beta", "ibportstate 40 7 width 1");
    subnet.output("beta", "ibportstate 40 7 enable");
    subnet.shows("alpha", "ibstatus mlx5_1", &["4: ACTIVE", "50 Gb/sec (1X HDR)"]);

    let _holder = subnet.start("alpha", "ibping -S");
    subnet.comes_to_show("beta", "ibping -c 1 -f 16", " 1 received");
    subnet.fault("port-down --device mlx5_1");
    subnet.shows("beta", "iblinkinfo", &["40 7[ ] ==( Down/ Polling)"]);
    subnet.fault("port-up");
    subnet.shows("beta", "iblinkinfo", &["Active/ LinkUp)==> 9 1[ ]"]);
}

#[test]
fn the_picture_shows_states_traffic_and_routes() {
    require("dot", "graphviz");
    let subnet =
        Subnet::new("--topology file", &[("file", &DUAL_RAIL.replace("\"right\"\n", "\"right\" # \"a \\\"<b>\"\n"))]);
    subnet.pair(["beta", "alpha"], "ib_write_bw -F -n 100 -s 4096");
    subnet.fault("cable-pull beta:2");
    let text = subnet.softfabric("topology").stdout;
    assert!(text.starts_with("switches: 2, adapters: 2, cables: 5, of them not active: 1\n"), "{text}");
    assert!(
        text.contains("-> \"beta\"[1] lid 5  4xEDR Active  sent 412000 B, received 0 B") && text.contains("Pulled"),
        "{text}"
    );
    assert_eq!(subnet.softfabric("topology alpha:2 beta").stdout.lines().count(), 3);
    assert!(subnet.softfabric("topology alpha beta:2").stderr.contains("has no route to LID 6"));
    std::fs::write(subnet.fabric.home().join("graph"), subnet.softfabric("topology --format dot alpha beta").stdout)
        .unwrap();
    let drawn = Process::start(subnet.fabric.plain("dot").args(["-Tsvg", "graph"])).succeed().stdout;
    assert!(drawn.contains("a \\&quot;&lt;b&gt;") && drawn.matches("class=\"edge\"").count() == 5, "{drawn}");
    assert!(
        subnet.softfabric("topology --topology torus:3x3").stdout.starts_with("switches: 9, adapters: 9, cables: 27,")
    );
}

#[test]
fn a_cluster_puts_its_hosts_on_a_topology() {
    require("rping", "rdmacm-utils");
    let line = "ssh host2 rping -s -C 1 2>/dev/null & until softfabric status | grep -q :7174; do sleep 0.02; done
        rping -c -C 1 -a host2 2>/dev/null; wait; ssh host2 cat /sys/class/infiniband/soft0/node_desc
        softfabric topology host1 host8 | grep -vc 'sent 0 B'; softfabric fault cable-pull host8 >/dev/null
        ssh host2 /usr/sbin/ibstat | grep -c Down";
    let fabric = Fabric::new();
    let run = Process::start(&mut fabric.cluster("--topology fat-tree:8 --node host1,host8", &["sh", "-c", line]))
        .succeed_quietly();
    assert_eq!(run.stdout, "host8 soft0\n4\n1\n");
}

#[test]
fn a_fat_tree_of_8192_adapters_carries_data_between_its_ends() {
    let subnet = Subnet::new("--topology fat-tree:8192", &[]);
    subnet.pair(["host1", "host8192"], "ib_send_lat -F -n 20");
    assert_eq!(subnet.output("host1", "ibtracert 1 8192").matches("-> switch port").count(), 5);
}

macro_rules! cases {
    ($($case:ident,)+) => {
        $(
            #[test]
            fn $case() {
                let subnet = Subnet::new("--topology file", &[("file", DUAL_RAIL)]);
                let program = subnet.fabric.install(&compile("subnet"));
                check_case(&subnet.start("host", &format!("{program} {}", stringify!($case))).succeed());
            }
        )+

        #[test]
        fn every_case_is_listed() {
            assert_lists_all("subnet", &[$(stringify!($case)),+]);
        }
    };
}

cases! {
    limited_members_reach_full_ones_and_not_each_other,
    a_set_gives_programs_its_events,
    a_management_key_keeps_strangers_out_until_its_lease_ends,
    a_connection_moves_to_its_alternate_path,
    a_request_with_no_route_fails_and_names_where_it_stops,
    a_datagram_from_the_second_port_shows_that_ports_lid,
    multicast_reaches_a_port_only_while_it_has_joined,
    a_subscriber_hears_of_a_port_that_leaves_and_returns,
    one_manager_at_a_time_holds_a_ports_issm_device,
}

#[test]
fn a_subnet_ends_with_its_last_run() {
    let fabric = Fabric::new();
    fabric.start_on_node("host --topology torus:2x2 --manager none", "ibstat").succeed_quietly();
    fabric.assert_nothing_stays_behind();
    fabric.start_on_node("host3 --topology fat-tree:3", "ibstat").succeed_quietly();
}
