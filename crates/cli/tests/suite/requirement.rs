//! `--require-rdma`, `--mtu`, and what `run` says of a program that it cannot reach.

use std::fs;

use crate::harness::{Fabric, Link, Process, Side, eventually, is_listening, require};

#[test]
fn a_run_without_traffic_fails_and_is_told_what_to_set() {
    let fabric = Fabric::new();
    for command in ["run", "cluster"] {
        let idle = fabric.tool(&[command, "--require-rdma", "ibv_devinfo"]).finish();
        assert!(idle.status.code() == Some(67) && idle.stderr.contains("UCX_TLS="), "{idle:?}");
        let failed = fabric.tool(&[command, "--require-rdma", "sh", "-c", "exit 3"]).finish();
        assert_eq!((failed.status.code(), failed.stderr.as_str()), (Some(3), ""));
    }
}

#[test]
fn the_passive_side_of_reads_and_writes_counts_too_and_the_amount_matters() {
    require("ib_read_bw", "perftest");
    for link in Link::WITHOUT_CM {
        let (fabric, port) =
            (link.fabric(), std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        for (program, least, status) in
            [("ib_read_bw", "1MB", 0), ("ib_write_bw", "1 MB", 0), ("ib_write_bw", "2MiB", 67)]
        {
            let (flag, line) = (format!("--require-rdma={least}"), format!("{program} -F -n 100 -s 10000 -p {port}"));
            let server = fabric.start_on(Side::Server, &[&flag], &["sh", "-c", &line]);
            assert!(eventually(|| is_listening(&server, port) || server.has_ended()), "{server}");
            let client = fabric.start_on(Side::Server, &[&flag], &["sh", "-c", &format!("{line} 127.0.0.1")]).finish();
            for side in [client, server.finish()] {
                assert_eq!(side.status.code(), Some(status), "{link:?} {program}: {side:?}");
            }
        }
    }
}

#[test]
fn the_mtu_does_not_depend_on_the_interface() {
    let fabric = Fabric::on_two_hosts();
    for mtu in ["512", "4096"] {
        let shown =
            fabric.start_on(Side::Server, &["--mtu", mtu], &["sh", "-c", "ibv_devinfo | grep active_mtu"]).succeed();
        assert!(shown.stdout.contains(mtu), "{shown:?}");
    }
}

#[test]
fn a_static_or_setuid_program_is_said_to_see_no_device() {
    let fabric = Fabric::new();
    fs::write(fabric.home().join("empty.c"), "int main(void) { return 0; }").unwrap();
    let build = "cc -o dynamic empty.c; cc -static -o static empty.c; cc -static-pie -o pie empty.c";
    Process::start(fabric.plain("sh").args(["-ec", build])).succeed();
    let said = |words: &[&str]| fabric.start(words).succeed().stderr;
    assert!(["./static", "./pie"].iter().all(|program| said(&[program]).contains("is statically linked")));
    assert!(said(&["mount", "--version"]).contains("is setuid"));
    assert_eq!(said(&["./dynamic"]) + &fabric.tool(&["run", "-q", "./static"]).succeed().stderr, "");
}
