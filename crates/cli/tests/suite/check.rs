//! `run --check`.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process};

use crate::c_programs::check_case;
use crate::clients::{check_perftest, check_pingpong, check_xsrq_pingpong};
use crate::harness::{Fabric, Link, Side, compile, eventually, require};

/// The case must get this one finding, with a backtrace that starts in its own source and leads through the case.
fn finds(links: &[Link], case: &str, finding: &str) {
    for link in links {
        let run = link.fabric().start_case(&["--check"], "checks", case).finish();
        let report = run.stderr.split_once(&format!("softfabric: check: {finding}")).map_or("", |(_, rest)| rest);
        let is_traced = report.lines().nth(2).is_some_and(|frame| frame.contains("verbs.h:") || frame.contains(".c:"))
            && report.contains(&format!("    {case} ("));
        let is_alone = run.stderr.ends_with("softfabric: check: 1 finding\n") && !run.stderr.contains("FAILED");
        assert!(run.status.code() == Some(66) && is_traced && is_alone, "{link:?}: {}\n{}", run.status, run.stderr);
    }
}

macro_rules! findings {
    ($($links:expr => $($case:ident: $finding:literal),+;)+) => {$($(
        #[test]
        fn $case() {
            finds(&$links, stringify!($case), $finding);
        }
    )+)+};
}

findings! {
    Link::WITHOUT_CM =>
        a_buffer_is_changed_before_its_completion: "buffer-changed: the buffer of the send (5000 B, wr_id 0)",
        a_region_is_deregistered_under_a_read: "region-deregistered",
        a_region_is_unmapped_under_a_receive: "region-unmapped: the buffer of a receive",
        a_region_is_unmapped_under_a_write: "region-unmapped";
    [Link::OneHost] =>
        a_region_is_deregistered_under_a_receive: "region-deregistered",
        no_request_is_signalled: "send-queue-stuck: all 64 slots",
        a_cq_is_smaller_than_its_send_queue: "cq-too-small: a CQ of 63 entries serves queues that hold 64 signalled",
        a_cq_is_smaller_than_its_shared_receive_queue: "cq-too-small: a CQ of 256 entries serves queues that hold 0 signalled sends and 257",
        an_event_is_never_acknowledged: "destroy-waits: ibv_destroy_cq waits for 1 event",
        a_domain_is_never_freed: "never-freed: the ibv_pd";
}

#[test]
fn a_changed_buffer_is_found_on_iwarp_too() {
    let (flags, case) = (["--check", "--allow=never-freed"], "buffers_are_changed_right_after_their_posts");
    let run = Link::Iwarp.fabric().start_case(&flags, "checks_on_ids", case).finish();
    assert!(
        run.status.code() == Some(66) && run.stderr.contains("buffer-changed") && run.stderr.contains(case),
        "{run:?}"
    );
}

#[test]
fn correct_cases_keep_passing_and_have_no_finding() {
    for link in [Link::OneHost, Link::Roce] {
        let fabric = link.fabric();
        for (program, case) in [
            ("ordering", "a_fenced_send_carries_what_the_read_before_it_fetched"),
            ("memory", "a_send_with_invalidate_closes_a_window_and_names_it"),
            ("transfers", "inline_lists_move_every_byte"),
        ] {
            fabric.start_case(&["--check", "--allow=never-freed"], program, case).succeed();
        }
    }
}

#[test]
fn an_lkey_is_no_rkey() {
    check_case(&Fabric::new().start_case(&["--check"], "checks", "an_lkey_is_no_rkey").succeed());
}

#[test]
fn work_is_deferred_and_a_correct_program_passes() {
    let run = Fabric::new().start_case(&["--check"], "checks", "a_correct_program_finds_its_work_deferred").succeed();
    assert_eq!(run.stderr, "");
}

#[test]
fn a_finding_in_a_child_fails_a_run_that_would_have_succeeded() {
    let fabric = Fabric::new();
    let program = fabric.install(&compile("checks"));
    let status = |flags: &[&str], script: &str| {
        fabric
            .start_on(Side::Server, flags, &["sh", "-c", script, &program, "no_request_is_signalled"])
            .finish()
            .status
            .code()
    };
    assert_eq!(status(&["--check"], "$0 $1 && exit 0; exit 1"), Some(66));
    assert_eq!(status(&["--check"], "$0 $1; exit 3"), Some(3));
    assert_eq!(status(&[], "SOFTFABRIC_CHECK=1 $0 $1"), Some(66));
    assert_eq!(status(&["--check", "--allow", "send-queue-stuck"], "$0 $1"), Some(0));
}

#[test]
fn signals_reach_the_program_and_its_death_is_the_runs() {
    let fabric = Fabric::new();
    let start = |flags: &[&str], script| fabric.start_on(Side::Server, flags, &["sh", "-c", script]);
    assert_eq!(start(&["--check"], "kill -USR2 $$").finish().status.signal(), Some(libc::SIGUSR2));
    let masks = |flags| start(flags, "exec grep -E '^Sig(Blk|Ign)' /proc/self/status").succeed().stdout;
    assert_eq!(masks(&["--check"]), masks(&[]));

    let trapping = start(&["--check"], "trap 'exit 7' TERM; echo ready; sleep 1000 & wait");
    assert!(eventually(|| !trapping.stdout().is_empty()), "{trapping}");
    kill_process(Pid::from_raw(trapping.id() as i32).unwrap(), Signal::TERM).unwrap();
    assert_eq!(trapping.finish().status.code(), Some(7));
}

#[test]
fn rping_has_no_finding_on_any_link() {
    for link in Link::ALL {
        for side in link.fabric().rping(&["--check"], &["--check"]) {
            assert!(!side.stderr.contains("check:"), "{link:?}: {}", side.stderr);
        }
    }
}

#[test]
fn the_pingpong_programs_have_no_finding() {
    let fabric = Fabric::new().with_variable("SOFTFABRIC_CHECK", "1");
    for program in ["rc_pingpong", "rc_pingpong -e -N", "uc_pingpong", "ud_pingpong -s 1024", "srq_pingpong"] {
        check_pingpong(&fabric, &format!("ibv_{program} -g 1 -c -n 200"));
    }
    check_xsrq_pingpong(&fabric, "ibv_xsrq_pingpong -g 1");
}

#[test]
fn perftest_has_no_finding_but_the_leaks_that_its_trace_confirms() {
    let fabric = Fabric::new().with_variable("SOFTFABRIC_CHECK", "1");
    for test in ["send_lat", "write_lat", "write_bw", "read_lat", "read_bw", "atomic_bw"] {
        check_perftest(&fabric, &format!("ib_{test} -F -n 200"));
    }
    let fabric = fabric.with_variable("SOFTFABRIC_ALLOW", "never-freed").with_variable("SOFTFABRIC_TRACE", "1");
    for (test, leaker) in [("send_bw", Side::Client), ("atomic_lat", Side::Server)] {
        let trace = &fabric.server_and_client(&format!("ib_{test} -F -n 200"))[leaker as usize].stderr;
        let [made, freed] = ["ibv_create_cq(", "ibv_destroy_cq("].map(|call| trace.matches(call).count());
        assert_eq!(made, freed + 1, "{test}");
    }
}

#[test]
fn ucx_and_libfabric_have_no_finding() {
    require("ucx_perftest", "ucx-utils");
    require("fi_pingpong", "libfabric-bin");
    let fabric = Fabric::new().with_variable("SOFTFABRIC_CHECK", "1").with_variable("UCX_TLS", "rc_v,ud_v");
    for test in ["tag_lat -s 8", "tag_bw -s 600000", "ucp_put_bw -s 5000", "ucp_get -s 5000", "ucp_fadd -s 8"] {
        fabric.server_and_client(&format!("ucx_perftest -w 5 -n 50 -t {test}"));
    }
    for provider in ["softfabric -e rdm", "verbs -e msg", "verbs;ofi_rxm -e rdm"] {
        for size in [64, 300_000] {
            fabric.server_and_client_by(["-B", "-P"], &format!("fi_pingpong -c -I 20 -S {size} -p {provider}"));
        }
    }
}
