//! `run --check` on programs that rely on an order, and `--check-report`.

use serde_json::Value;

use crate::harness::{Fabric, Link, eventually};

/// Runs a case of `orders.c`, and returns its status, its stderr and its findings.
fn checked(fabric: &Fabric, case: &str) -> (Option<i32>, String, Vec<Value>) {
    let run = fabric.start_case(&["--check-report", "report.json"], "orders", case).finish();
    let report: Value = serde_json::from_slice(&std::fs::read(fabric.home().join("report.json")).unwrap()).unwrap();
    (run.status.code(), run.stderr, report["findings"].as_array().unwrap().clone())
}

fn only_the_wrong_twin_is_found(case: &str, kind: &str, backtraces: usize) {
    for link in [Link::OneHost, Link::Roce] {
        let fabric = link.fabric();
        let (status, stderr, findings) = checked(&fabric, case);
        assert!(status == Some(66) && stderr.contains(&format!("check: {kind}: ")), "{link:?}: {status:?} {stderr}");
        assert_eq!(Vec::from_iter(findings.iter().map(|finding| &finding["kind"])), [kind], "{link:?}: {stderr}");
        let traces = findings[0]["backtraces"].as_array().unwrap();
        let names_the_case =
            |trace: &&Value| trace["frames"].as_array().unwrap().iter().any(|it| it["function"] == case);
        assert_eq!(traces.iter().filter(names_the_case).count(), backtraces, "{link:?}: {traces:?}");
        let corrected = checked(&fabric.with_variable("CORRECTED", "1"), case);
        assert_eq!(corrected, (Some(0), String::new(), Vec::new()), "{link:?}");
    }
}

macro_rules! twins {
    ($($case:ident: $kind:literal $backtraces:literal,)+) => {$(
        #[test]
        fn $case() {
            only_the_wrong_twin_is_found(stringify!($case), $kind, $backtraces);
        }
    )+};
}

twins! {
    a_write_follows_a_read_of_its_target: "fence-missing" 2,
    a_write_forwards_what_a_read_fetches: "fence-missing" 2,
    two_reads_fill_one_buffer: "buffers-overlap" 2,
    one_queue_pair_writes_what_another_reads: "queue-pairs-unordered" 2,
    a_receive_is_posted_after_its_message_came: "receive-late" 1,
    a_program_sleeps_without_polling_after_arming: "poll-missing" 1,
    a_program_sleeps_without_polling_after_arming_for_solicited_events: "poll-missing" 1,
    more_reads_are_in_flight_than_the_responder_takes: "too-many-reads" 1,
    a_queue_pair_goes_with_completions_of_shared_receives: "receives-lost" 2,
}

#[test]
fn a_program_that_trusts_a_flag_fails_only_under_relaxed_ordering() {
    for case in ["a_flag_is_trusted_that_follows_its_data", "a_flag_is_trusted_that_ends_its_data"] {
        let fabric = Fabric::new();
        let (status, stderr, _) = checked(&fabric, case);
        assert!(status != Some(0) && stderr.contains("the flag came before its data"), "{case}: {stderr}");
        assert_eq!(checked(&fabric.with_variable("CORRECTED", "1"), case), (Some(0), String::new(), Vec::new()));
    }
}

#[test]
fn check_takes_the_liberties_that_cards_take() {
    let fabric = Fabric::new();
    for case in [
        "an_unfenced_write_overtakes_a_read_and_a_fenced_one_never",
        "queue_pairs_run_in_either_order",
        "a_receive_is_whole_only_once_it_has_completed",
        "a_failed_completion_keeps_only_its_defined_fields",
    ] {
        fabric
            .start_case(&["--check", "--seed=1", "--allow=fence-missing,queue-pairs-unordered"], "orders", case)
            .succeed();
    }
}

#[test]
fn status_explains_a_hang_on_an_armed_queue() {
    let fabric = Fabric::new();
    let program = fabric.start_case(&[], "orders", "a_program_hangs_on_an_armed_queue");
    let expected = "1/256 completions, armed\n    no event is due";
    assert!(eventually(|| fabric.tool(&["status"]).succeed().stdout.contains(expected) || program.has_ended()));
    assert!(!program.has_ended(), "{program}");
}

#[test]
fn a_report_replaces_only_an_earlier_one() {
    let fabric = Fabric::new();
    fabric.start(&["sh", "-c", "echo mine > notes"]).succeed();
    let refused = fabric.tool(&["run", "--check-report", "notes", "--", "true"]).finish();
    assert!(!refused.status.success() && refused.stderr.contains("notes"), "{refused:?}");
    assert_eq!(std::fs::read_to_string(fabric.home().join("notes")).unwrap(), "mine\n");
}
