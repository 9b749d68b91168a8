//! The InfiniBand link: Debian's diagnostic tools and verbs programs on a subnet, and the cases of `mads.c`.

use rustix::process::{Pid, Signal, kill_process};

use crate::c_programs::{assert_lists_all, check_case};
use crate::harness::{Fabric, Process, Side, Subnet, compile, eventually, require};

const PAIR: [&str; 2] = ["alpha", "beta"];

/// Three nodes, with the LIDs 2, 3 and 4. Each runs a server of `ibping`, which also keeps the subnet up.
fn three_nodes() -> (Subnet, [Process; 2]) {
    require("ibping", "infiniband-diags");
    let fabric = Fabric::new();
    let serve = |(node, lid)| {
        let server = fabric.start_on_node(node, "ibping -S");
        let pings =
            || fabric.start_on_node(node, &format!("ibping -f -c 1 {lid}")).finish().stdout.contains(" 1 received");
        assert!(eventually(pings), "{server}");
        server
    };
    let [first, others @ ..] = [("alpha", 2), ("beta", 3), ("gamma", 4)].map(serve);
    (Subnet::kept_by(first, fabric), others)
}

#[test]
fn the_diagnostic_tools_describe_three_nodes() {
    let (subnet, _servers) = three_nodes();
    let guid = subnet.output("beta", "ibstat -p");
    let gid = format!(
        "fe80::{}",
        std::net::Ipv6Addr::from_bits(u128::from_str_radix(&guid[2..], 16).unwrap())
            .to_string()
            .trim_start_matches(':')
    );
    let shows = |line: &str, facts: &[&str]| subnet.shows("alpha", line, facts);
    subnet.shows(
        "beta",
        "ibstat",
        &["State: Active", "Rate: 100", "Base lid: 3", "SM lid: 1", "Link layer: InfiniBand"],
    );
    subnet.shows("beta", "ibaddr", &[&format!("GID {gid} LID start 0x3 end 0x3")]);
    shows(&format!("ibaddr -G {guid}"), &["LID start 0x3"]);
    shows("sminfo", &["sm lid 1 ", "SMINFO_MASTER"]);
    shows("smpquery nodedesc 4", &["gamma soft0"]);
    shows("smpquery -D nodeinfo 0,1,2", &["Channel Adapter", &format!("PortGuid: {guid}")]);
    shows("smpquery -c nodedesc 1 0,3", &["gamma soft0"]);
    shows("smpquery portinfo 3", &["Lid: 3", "LinkState: Active", "LinkWidthActive: 4X", "NeighborMTU: 4096"]);
    shows("smpquery switchinfo 1", &["LinearFdbTop: 4"]);
    shows("smpquery pkeys 3", &["0: 0xffff"]);
    shows("ibhosts", &["\"alpha soft0\"", &format!("{guid} ports 1 \"beta soft0\""), "\"gamma soft0\""]);
    shows("ibnetdiscover", &["\"beta soft0\" lid 3 4xEDR", "lid 4 lmc 0 \"softfabric switch 0\" lid 1 4xEDR"]);
    shows(
        "iblinkinfo",
        &["1 2[ ] ==( 4X 25.78125 Gbps Active/ LinkUp)==> 3 1[ ] \"beta soft0\"", "1 4[ ] ==( Down/ Polling)"],
    );
    shows("ibtracert 2 4", &["[1] -> switch port", "[3] -> ca port", "lid 4-4 \"gamma soft0\""]);
    shows("ibroute 1", &["0x0004 003", "4 valid lids"]);
    shows("ibping -f -c 3 3", &["3 packets transmitted, 3 received"]);
}

/// With the test above and those of `subnet`, each program of infiniband-diags has been run.
#[test]
fn the_other_diagnostic_tools_work_or_are_refused() {
    let (subnet, _servers) = three_nodes();
    let (guid, shows) =
        (subnet.output("beta", "ibstat -p"), |line: &str, facts: &[&str]| subnet.shows("alpha", line, facts));
    shows("ibstatus", &["base lid: 0x2", "state: 4: ACTIVE", "rate: 100 Gb/sec (4X EDR)"]);
    shows("ibswitches", &["ports 8 \"softfabric switch 0\" enhanced port 0 lid 1"]);
    shows("ibnodes", &["\"gamma soft0\"", "\"softfabric switch 0\""]);
    assert_eq!(subnet.output("alpha", "ibrouters"), "");
    shows("smpdump 3 0x10", &["6265 7461 2073 6f66 7430"]);
    shows("dump_fts", &["0x0004 003"]);
    shows("dump_lfts", &["0x0004 003"]);
    shows("ibnetdiscover --cache old", &[]);
    shows(&format!("ibcacheedit --caguid {guid}:0x1234 old new"), &[]);
    shows("ibnetdiscover --load-cache new", &["caguid=0x1234"]);
    shows(
        "sh -c 'dump_lfts >tables; check_lft_balance -v -l tables -i old'",
        &["Switch Port Usage: softfabric switch 0"],
    );
    // Two scripts keep what they discover in a directory of root's, unless they are told another.
    let with_own_cache = |script: &str| {
        format!("perl -MIBswcountlimits -e '$IBswcountlimits::cache_dir = \".\"; do($0 = shift)' /usr/sbin/{script}")
    };
    shows(&with_own_cache("ibfindnodesusing 0x0253468000000001 2"), &["beta"]);
    assert!(!subnet.output("alpha", &with_own_cache("ibidsverify")).contains("ERROR"));
    let _member = subnet.start("beta", "mckey -m 239.1.2.3 -b 127.0.0.1");
    subnet.comes_to_show("alpha", "dump_mfts", "0xc001 x");
    let _server = subnet.start("gamma", "ibsysstat -S");
    subnet.comes_to_show("alpha", "ibsysstat 4 ping", "sysstat ping succeeded");
    for line in ["vendstat -N 3", "ibccquery CongestionInfo 3", "ibccconfig CongestionKeyInfo 3 0 0 0 0"] {
        let run = subnet.start("alpha", line).finish();
        assert!(!run.status.success() && (run.stdout + &run.stderr).contains("iberror: failed"), "{line}");
    }
}

#[test]
fn a_capture_holds_the_mads_that_a_program_sends_and_gets() {
    require("tshark", "tshark");
    let (subnet, _servers) = three_nodes();
    subnet.output("alpha --capture mads.pcapng", "sh -c 'smpquery nodedesc 3; saquery NR'");
    let listed = Process::start(subnet.fabric.plain("tshark").args(["-r", "mads.pcapng"])).succeed().stdout;
    for fact in ["SubnGet(NodeDescription)", "SubnGetResp(NodeDescription)", "SubnAdmGetTable(NodeRecord)"] {
        assert!(listed.contains(fact), "{fact}: {listed}");
    }
    assert_eq!(listed.matches("SubnAdmGetTableResp(NodeRecord)").count(), 3, "{listed}");
}

#[test]
fn saquery_lists_each_kind_of_record() {
    let (subnet, _servers) = three_nodes();
    let mads = subnet.fabric.install(&compile("mads"));
    subnet.output("beta", &format!("{mads} a_service_is_registered"));
    let counts = [("NR", 4), ("PR", 16), ("LR", 6), ("PIR", 12), ("SWIR", 1), ("SMIR", 1), ("GIR", 4), ("PKTR", 4)];
    let counts =
        counts.into_iter().chain([("SL2VL", 3 + 9 * 9), ("VLAR", 2 * 12), ("LFTR", 1), ("MFTR", 1), ("IIR", 0)]);
    for (kind, count) in counts {
        let output = subnet.output("alpha", &format!("saquery {kind}"));
        assert_eq!(output.matches("ecord dump").count(), count, "{kind}: {output}");
    }
    let shows = |line: &str, facts: &[&str]| subnet.shows("alpha", line, facts);
    shows("saquery NR 4", &["NodeDescription gamma soft0"]);
    shows("saquery --src-to-dst 2:3", &["dlid 3 slid 2", "mtu 0x85 rate 0x90 pkt_life 0x92"]);
    shows("saquery -g", &["MGID ff12:401b:ffff::ffff:ffff Mlid 0xC000"]);
    shows("saquery -S", &["ServiceID 0x0000000000001234", "ServiceName printer"]);
    shows("saquery -s", &["EndPortLid 1"]);
    shows("saquery -c", &["Class version 2"]);
}

#[test]
fn perfquery_shows_what_perftest_moved() {
    let (subnet, _servers) = three_nodes();
    // Each packet of 4 KiB has 24 bytes of headers, and a word is 4 bytes.
    let (packets, words) = (500 * 16, 500 * 16 * (4096 + 24) / 4);
    subnet.pair(PAIR, "ib_write_bw -F -n 500 -s 65536");
    let places = [("3", "PortXmitData"), ("1 2", "PortRcvData"), ("1 1", "PortXmitData"), ("2", "PortRcvData")];
    assert_eq!(places.map(|(place, name)| subnet.counter("gamma", place, name)), [words; 4]);
    assert_eq!([subnet.counter("gamma", "3", "PortRcvData"), subnet.counter("gamma", "4", "PortRcvData")], [0, 0]);
    subnet.shows("beta", "perfquery", &[&format!("PortXmitData: {words}"), &format!("PortXmitPkts: {packets}")]);
    subnet.output("gamma", "perfquery -R 3 1");
    subnet.pair(PAIR, "ib_read_bw -F -n 500 -s 65536");
    assert_eq!([subnet.counter("gamma", "3", "PortXmitData"), subnet.counter("gamma", "3", "PortRcvData")], [0, words]);
}

#[test]
fn verbs_programs_need_no_gid() {
    let (subnet, _servers) = three_nodes();
    for program in ["ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong"] {
        let client = subnet.pair(PAIR, &format!("{program} -n 20"));
        assert!(
            client.stdout.contains("remote address: LID 0x0002") && client.stdout.contains("20 iters"),
            "{client:?}"
        );
    }
    let (server, port) = subnet.serve("alpha", "qperf -lp");
    let client = subnet.start("beta", &format!("qperf 127.0.0.1 -lp {port} -t 1 rc_lat ud_lat")).succeed_quietly();
    server.assert_quiet();
    assert_eq!(client.stdout.matches("latency  =").count(), 2, "{client:?}");
}

#[test]
fn rping_udaddy_and_mckey_work_between_nodes() {
    let (Subnet { fabric, .. }, _servers) = &three_nodes();
    let mckey = [("alpha", ""), ("gamma", " -s")]
        .map(|(node, role)| fabric.start_on_node(node, &format!("mckey -m 239.1.2.3 -b 127.0.0.1{role}")));
    let pairs = [
        ("rping -s -a 127.0.0.1", "rping -c -v -V -C 20 -a 127.0.0.1", "rdma-ping-19:"),
        ("udaddy", "udaddy -s 127.0.0.1", "data transfers complete"),
    ];
    for (server, client, success) in pairs {
        let server = fabric.start_on_node("alpha", server);
        assert!(eventually(|| fabric.start_on_node("beta", client).finish().stdout.contains(success)), "{server}");
        server.succeed_quietly();
    }
    for side in mckey.map(Process::succeed_quietly) {
        assert!(side.stdout.contains("mlid 0xc001") && side.stdout.contains("data transfers complete"), "{side:?}");
    }
}

#[test]
fn nodes_keep_their_lids_and_their_agents_when_the_agent_is_replaced() {
    let (subnet, _servers) = three_nodes();
    let binary = subnet.fabric.binary();
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let mut agents =
        processes.filter(|process| std::fs::read_link(process.path().join("exe")).is_ok_and(|exe| exe == binary));
    let agent = agents.next().unwrap().file_name().to_str().unwrap().parse().unwrap();
    kill_process(Pid::from_raw(agent).unwrap(), Signal::KILL).unwrap();
    assert!(eventually(|| std::fs::read_link(format!("/proc/{agent}/exe")).is_err()));
    subnet.shows("delta", "ibstat", &["Base lid: 5"]);
    subnet.shows("delta", "smpquery nodedesc 3", &["beta soft0"]);
    subnet.shows("delta", "ibping -f -c 1 4", &[" 1 received"]);
}

#[test]
fn on_roce_ibstat_works_and_mads_are_refused() {
    require("ibstat", "infiniband-diags");
    let fabric = Fabric::new();
    assert!(fabric.start(&["/usr/sbin/ibstat"]).succeed().stdout.contains("Link layer: Ethernet"));
    let refused = fabric.start_on(Side::Server, &[], &["/usr/sbin/sminfo"]).finish();
    assert!(!refused.status.success() && refused.stderr.contains("--link ib"), "{refused:?}");
}

#[test]
fn explain_reads_a_status_word() {
    let fabric = Fabric::new();
    let explain = |code| Process::start(fabric.plain(fabric.binary()).args(["explain", "sa", code])).finish();
    assert!(explain("0x0300").stdout.starts_with("3 UMAD_SA_STATUS_NO_RECORDS: No Records\n"));
    assert_eq!(explain("0x0700").stdout, explain("7").stdout);
    assert!(!explain("0x0900").status.success());
}

macro_rules! cases {
    ($($case:ident,)+) => {
        $(
            #[test]
            fn $case() {
                let fabric = Fabric::new();
                let program = fabric.install(&compile("mads"));
                check_case(&fabric.start_on_node("alpha", &format!("{program} {}", stringify!($case))).succeed());
                fabric.assert_nothing_stays_behind();
            }
        )+

        #[test]
        fn every_case_is_listed() {
            assert_lists_all("mads", &[$(stringify!($case)),+]);
        }
    };
}

cases! {
    each_status_arises_from_its_cause,
    a_service_is_registered,
    a_table_of_a_thousand_nodes_arrives_whole_and_in_segments,
    paths_obey_selectors_and_come_in_sets,
    a_malformed_mad_gets_a_status_or_is_counted,
    a_long_message_reaches_a_program_on_another_node,
    the_connection_manager_asks_the_sa,
    a_datagram_shows_its_source_lid_and_needs_the_right_destination,
}
