//! rsockets: the cases of `rsockets.c` on every link, librdmacm's own programs, and iperf3 and Redis over librspreload.

use std::fs;
use std::path::PathBuf;

use crate::c_programs::{assert_lists_all, check_case};
use crate::harness::{Fabric, Finished, Link, Process, Side, eventually, require};

macro_rules! cases {
    ($($case:ident: $links:expr,)+) => {
        $(
            #[test]
            fn $case() {
                for link in $links {
                    println!("on {link:?}");
                    check_case(&link.fabric().start_case(&[], "rsockets", stringify!($case)).succeed());
                }
            }
        )+

        #[test]
        fn every_case_is_listed() {
            assert_lists_all("rsockets", &[$(stringify!($case)),+]);
        }
    };
}

cases! {
    four_threads_stream_both_ways_and_closing_frees_every_descriptor: Link::ALL,
    data_outlasts_a_shutdown_and_a_close: Link::ALL,
    a_socket_that_does_not_block_reports_by_poll: Link::ALL,
    select_and_epoll_mix_rsockets_with_other_descriptors: [Link::OneHost],
    an_edge_triggered_member_is_reported_once_for_each_arrival: Link::ALL,
    a_blocked_read_obeys_signals_timeouts_and_cancellation: [Link::OneHost],
    a_direct_write_lands_before_the_next_message: Link::ALL,
    options_read_back_and_bad_arguments_are_refused: [Link::OneHost, Link::InfiniBand],
    a_killed_peer_ends_the_stream: [Link::OneHost],
    datagrams_keep_their_bounds_and_name_their_sender: [Link::OneHost, Link::InfiniBand, Link::Roce],
}

/// One host, and two hosts joined by RoCE and by iWARP.
fn fabrics() -> impl Iterator<Item = Fabric> {
    [Fabric::new, Fabric::on_two_hosts, || Fabric::on_two_hosts().with_link("iwarp")].into_iter().map(|make| make())
}

fn start(fabric: &Fabric, side: Side, line: &str) -> Process {
    let line = line.replace("SERVER", fabric.server_address());
    fabric.start_on(side, &[], &line.split_whitespace().collect::<Vec<_>>())
}

/// What `softfabric status` says on the server's host, which is nothing before a program has joined.
fn status(fabric: &Fabric) -> String {
    fabric.tool(&["status", "--json"]).finish().stdout
}

fn serve(fabric: &Fabric, line: &str) -> Process {
    require("rstream", "rdmacm-utils");
    let server = start(fabric, Side::Server, line);
    assert!(eventually(|| status(fabric).contains(":7471") || server.has_ended()), "{server}");
    server
}

/// These programs print their failures, and may then exit with 0.
fn succeed_quietly(process: Process) -> Finished {
    let finished = process.succeed();
    assert!(finished.stderr.is_empty() && !finished.stdout.contains("failed"), "{finished:?}");
    finished
}

#[test]
fn rstream_and_riostream_verify_their_data() {
    for fabric in fabrics() {
        for line in ["rstream -T b -S 70001", "rstream -T a -S 1000", "rstream -T n -S 64", "riostream -T b -S 70001"] {
            let line = format!("{line} -T v -C 3 -I 10");
            let server = serve(&fabric, &line);
            let client = succeed_quietly(start(&fabric, Side::Client, &format!("{line} -s SERVER")));
            assert!(client.stdout.contains("custom"), "{client:?}");
            succeed_quietly(server);
        }
        fabric.assert_nothing_stays_behind();
    }
}

#[test]
fn rcopy_copies_a_file() {
    for fabric in fabrics() {
        let bytes: Vec<u8> = (0..3_000_001_u32).map(|index| (index % 253) as u8).collect();
        fs::write(fabric.home().join("original"), &bytes).unwrap();
        let server = serve(&fabric, "rcopy -p 7471");
        succeed_quietly(start(&fabric, Side::Client, "rcopy original SERVER:copy -p 7471"));
        assert!(fs::read(fabric.home().join("copy")).unwrap() == bytes);
        server.assert_quiet();
    }
}

/// What the programs on the server's host have sent.
fn bytes_sent(fabric: &Fabric) -> u64 {
    fabric.status()["totals"]["bytes"].as_u64().unwrap()
}

#[test]
fn udpong_moves_from_udp_to_its_queue_pair() {
    require("udpong", "rdmacm-utils");
    let fabric = Fabric::on_two_hosts();
    let server = start(&fabric, Side::Server, "udpong -b SERVER -p 7471");
    let is_bound = || fs::read_to_string(format!("/proc/{}/net/udp", server.id())).unwrap().contains(":1D2F ");
    assert!(eventually(is_bound), "{server}");
    let client = succeed_quietly(start(&fabric, Side::Client, "udpong -s SERVER -p 7471 -T e -C 100 -S 1000"));
    assert!(client.stdout.contains("custom"), "{client:?}");
    assert!(bytes_sent(&fabric) >= 100 * 1000, "{}", status(&fabric));
    server.assert_quiet();
}

fn debians_librspreload() -> String {
    let library = format!("/usr/lib/{}-linux-gnu/rsocket/librspreload.so", std::env::consts::ARCH);
    assert!(fs::exists(&library).unwrap(), "this test needs {library}: apt install librdmacm1");
    library
}

/// Only the program gets the library, and not the command that starts it.
fn start_preloaded(fabric: &Fabric, side: Side, library: &str, line: &str) -> Process {
    let line = line.replace("SERVER", fabric.server_address());
    let script = format!("LD_PRELOAD=\"$LD_PRELOAD:{library}\" exec {line}");
    fabric.start_on(side, &[], &["sh", "-c", &script])
}

/// It calls `connect` again to learn whether the first call has ended. The server waits with epoll, which Debian's library
/// does not take over, so socat stands in front of it.
#[test]
fn redis_cli_runs_over_debians_librspreload() {
    require("redis-server", "redis-server");
    require("redis-cli", "redis-tools");
    require("socat", "socat");
    let (fabric, library) = (Fabric::new(), debians_librspreload());
    let server = Process::start(fabric.plain("redis-server").args(["--port", "0", "--unixsocket", "redis.socket"]));
    assert!(eventually(|| fabric.home().join("redis.socket").exists()), "{server}");
    for (command, answer) in [("set colour mauve", "OK\n"), ("get colour", "mauve\n")] {
        let relay =
            start_preloaded(&fabric, Side::Server, &library, "socat TCP4-LISTEN:7471 UNIX-CONNECT:redis.socket");
        assert!(eventually(|| status(&fabric).contains(":7471") || relay.has_ended()), "{relay}");
        let client = start_preloaded(&fabric, Side::Client, &library, &format!("redis-cli -p 7471 {command}"));
        assert_eq!(succeed_quietly(client).stdout, answer);
        relay.succeed_quietly();
    }
}

/// The benchmark waits with epoll too. conda-forge's library does not take over `fcntl64`, which Debian's server uses.
#[test]
#[ignore = "needs REDIS_PREFIX: micromamba create -p PREFIX -c conda-forge 'rdma-core>=65' redis-server"]
fn redis_and_its_benchmark_run_over_the_newest_librspreload() {
    require("redis-benchmark", "redis-tools");
    let prefix = PathBuf::from(std::env::var_os("REDIS_PREFIX").expect("this test needs REDIS_PREFIX"));
    for fabric in fabrics() {
        let [library, program] =
            ["lib/rsocket/librspreload.so", "bin/redis-server"].map(|file| fabric.install(&prefix.join(file)));
        let line = format!("{program} --bind SERVER --port 7471 --protected-mode no");
        let server = start_preloaded(&fabric, Side::Server, &library, &line);
        assert!(eventually(|| status(&fabric).contains(":7471") || server.has_ended()), "{server}");
        let run = |line| succeed_quietly(start_preloaded(&fabric, Side::Client, &library, line)).stdout;
        let results = run("redis-benchmark -h SERVER -p 7471 -c 20 -n 2000 -d 1000 -t set,get --csv");
        assert!(results.contains("\"SET\"") && results.contains("\"GET\""), "{results}");
        assert_eq!(run("redis-cli -h SERVER -p 7471 strlen key:__rand_int__"), "1000\n");
        assert!(bytes_sent(&fabric) >= 2000 * 1000, "{}", status(&fabric));
        server.assert_quiet();
    }
}

#[test]
fn iperf3_runs_over_librspreload_and_status_shows_its_bytes() {
    require("iperf3", "iperf3");
    let library = debians_librspreload();
    for fabric in fabrics() {
        let iperf3 = |side, flags: &[&str]| {
            let words = [&["iperf3", "-p", "7471"], flags].concat();
            Process::start(fabric.command_on(side, &[], &words).env("LD_PRELOAD", &library))
        };
        // The server closes all its sockets after a test, and the counts end with the last program on the fabric.
        let _bystander = fabric.rping_server(&[]);
        let server = iperf3(Side::Server, &["-s"]);
        assert!(eventually(|| status(&fabric).contains(":7471") || server.has_ended()), "{server}");
        let client = succeed_quietly(iperf3(Side::Client, &["-c", fabric.server_address(), "-R", "-n", "20M"]));
        assert!(client.stdout.contains("iperf Done"), "{client:?}");
        assert!(bytes_sent(&fabric) >= 20 << 20, "{}", status(&fabric));
        server.assert_quiet();
    }
}
