//! `run --capture` and `run --trace`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use crate::harness::{Fabric, Link, Process, eventually, require};

/// One field of each packet. No packet may be malformed.
pub fn fields(file: &Path, field: &str) -> Vec<String> {
    require("tshark", "tshark");
    let mut tshark = Command::new("tshark");
    // These guess at protocols inside a payload, and call it malformed when they guess wrong.
    let guessers = ["rpcordma", "smb_direct", "iser", "nvme-rdma", "smc", "fcoib", "infiniband_sdp"];
    tshark.args(guessers.iter().flat_map(|name| ["--disable-protocol", name]));
    tshark.args(["-o", "tcp.try_heuristic_first:TRUE", "-T", "fields", "-e", "_ws.malformed", "-e", field, "-r"]);
    let table = Process::start(tshark.arg(file)).succeed().stdout;
    table.lines().map(|row| row.strip_prefix('\t').unwrap_or_else(|| panic!("malformed: {row}")).to_owned()).collect()
}

fn count(packets: &[String], kind: &str) -> usize {
    packets.iter().filter(|summary| summary.contains(kind)).count()
}

/// Holds a capture to what [`Fabric::rping`] does.
fn check_rping(link: Link, file: &Path) {
    let mut packets = fields(file, "_ws.col.Info");
    if link == Link::Roce {
        // A descheduled peer makes RoCE repeat itself.
        let numbered: BTreeSet<_> = packets.into_iter().zip(fields(file, "infiniband.bth.psn")).collect();
        packets = numbered.into_iter().map(|(summary, _)| summary).collect();
    }
    let expected: &[_] = match link {
        Link::Iwarp => {
            &[("MPA Request Frame", 1), ("MPA Reply Frame", 1), ("Send", 20), ("Read Request", 5), ("Read Response", 5)]
        }
        _ => {
            &[("ConnectRequest", 1), ("ConnectReply", 1), ("ReadyToUse", 1), ("RC Send Only", 20), ("Read Request", 5)]
        }
    };
    for &(kind, number) in expected {
        assert_eq!(count(&packets, kind), number, "{link:?}: {kind:?} in:\n{}", packets.join("\n"));
    }
    assert!(count(&packets, "Write") >= 5, "{link:?}:\n{}", packets.join("\n"));
    if link != Link::Iwarp {
        assert!(["DisconnectRequest", "Read Response", "Acknowledge"].iter().all(|kind| count(&packets, kind) > 0));
    }
}

#[test]
fn either_side_of_rping_records_both_directions_on_every_link() {
    for link in Link::ALL {
        let fabric = link.fabric();
        fabric.rping(&[], &["--capture", "client.pcapng"]);
        check_rping(link, &fabric.home().join("client.pcapng"));
    }
    let fabric = Link::OneHost.fabric();
    fabric.rping(&["--capture", "server.pcapng"], &[]);
    check_rping(Link::OneHost, &fabric.home().join("server.pcapng"));
}

#[test]
fn two_sides_that_share_a_file_record_each_packet_once() {
    for link in [Link::OneHost, Link::Iwarp] {
        let fabric = link.fabric().with_variable("SOFTFABRIC_CAPTURE", "both.pcapng");
        fabric.rping(&[], &[]);
        check_rping(link, &fabric.home().join("both.pcapng"));
    }
}

#[test]
fn atomics_datagrams_and_refusals_are_recorded_on_one_host() {
    let fabric = Fabric::new();
    for (program, case, kind, number) in [
        ("faults", "datagrams_count_to_100", "UD Send Only Immediate", 101..usize::MAX),
        ("failures", "an_atomic_must_be_aligned", "Fetch Add", 1..2),
        ("failures", "an_unknown_rkey_fails_both_sides", "Acknowledge", 1..2),
    ] {
        fabric.start_case(&["--capture", "case.pcapng"], program, case).succeed();
        let packets = fields(&fabric.home().join("case.pcapng"), "_ws.col.Info");
        assert!(number.contains(&count(&packets, kind)), "{case}:\n{}", packets.join("\n"));
    }
    assert_eq!(fields(&fabric.home().join("case.pcapng"), "infiniband.aeth.syndrome").last().unwrap(), "98");
}

#[test]
fn a_killed_program_leaves_its_packets_readable() {
    let fabric = Fabric::new();
    let pair = fabric.start_case(&["--capture", "killed.pcapng"], "faults", "a_pair_stands_still");
    assert!(eventually(|| !pair.stdout().is_empty() || pair.has_ended()), "{pair}");
    drop(pair);
    let packets = fields(&fabric.home().join("killed.pcapng"), "_ws.col.Info");
    assert_eq!(["Write Only", "Send Only", "Acknowledge"].map(|kind| count(&packets, kind)), [3, 1, 4], "{packets:?}");
}

#[test]
fn a_file_that_cannot_be_made_stops_the_run() {
    let run = Fabric::new().tool(&["run", "--capture", "no/such.pcapng", "--", "echo", "ran"]).finish();
    assert!(
        run.status.code() == Some(125) && run.stdout.is_empty() && run.stderr.contains("no/such.pcapng"),
        "{run:?}"
    );
}

#[test]
fn a_trace_has_each_call_with_its_arguments_and_result() {
    let fabric = Fabric::new();
    let [server, client] = fabric.rping(&["--trace"], &["--trace"]);
    let lines: Vec<_> = client.stderr.lines().chain(server.stderr.lines()).map(str::to_owned).collect();
    assert_eq!(["ibv_post_send(", " RDMA_READ flags=SIGNALED [3000 B at 0x"].map(|kind| count(&lines, kind)), [30, 5]);
    for fact in [
        "dst_addr=127.0.0.1:7174, timeout_ms=2000) = 0",
        "= 0 {RDMA_CM_EVENT_ESTABLISHED status=0",
        "attr={STATE=RTS ",
        "length=3000, access=LOCAL_WRITE|REMOTE_WRITE|REMOTE_READ) = {lkey=0x",
        "{RC max_send_wr=16 max_recv_wr=2",
        "IBV_WC_SUCCESS RECV 16 B",
    ] {
        assert!(count(&lines, fact) > 0, "no {fact:?} in:\n{}", lines.join("\n"));
    }
    let refused =
        fabric.start_case(&["--trace"], "refusals", "remote_write_and_atomic_access_need_local_write").succeed();
    assert!(refused.stderr.contains(") = NULL (EINVAL)\n"), "{refused:?}");
}

#[test]
fn a_file_that_is_no_capture_is_not_added_to() {
    let fabric = Fabric::new();
    let script = "echo notes >mine; SOFTFABRIC_CAPTURE=mine ibv_devinfo; cat mine";
    let run = fabric.start(&["sh", "-c", script]).succeed();
    assert!(run.stdout == "notes\n" && run.stderr.contains("something other than a capture"), "{run:?}");
}
