//! rdma-core's own test suite, as Debian ships it.

use std::path::Path;

use crate::harness::{Fabric, Process, require};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// pyverbs is installed for this interpreter alone.
const PYTHON: &str = "/usr/bin/python3";
const LEAST_PASSES: usize = 120;

/// The tally in unittest's last lines: `Ran 400 tests in 9s`, then `OK (skipped=260)`.
fn figure_after(report: &str, label: &str) -> usize {
    let (_, rest) = report.rsplit_once(label).unwrap_or_else(|| panic!("no {label:?} in:\n{report}"));
    rest.split(|letter: char| !letter.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn its_suite_has_no_failure_and_at_least_120_vendor_neutral_passes() {
    require("gunzip", "gzip");
    assert!(Path::new(SUITE).exists(), "this test needs {SUITE}: apt install rdma-core python3-pyverbs, with docs");
    let fabric = Fabric::new();
    Process::start(fabric.plain("cp").args(["-rL", SUITE, "tests"])).succeed();
    Process::start(fabric.plain("gunzip").args(["-r", "tests"])).succeed();

    // It exits with 1 after any failure or error.
    let run =
        |filter: &[&str]| fabric.start(&[&[PYTHON, "tests/run_tests.py", "-v"], filter].concat()).succeed().stderr;
    let passes = |report: &str| figure_after(report, "\nRan ") - figure_after(report, "\nOK (skipped=");
    let report = run(&[]);
    assert!(!report.contains("panicked"), "{report}");
    let neutral = passes(&report) - passes(&run(&["-k", "tests.test_mlx5", "-k", "tests.test_efa"]));
    assert!(neutral >= LEAST_PASSES, "only {neutral} vendor-neutral tests passed:\n{report}");
    let connections = run(&["-k", "tests.test_rdmacm"]);
    assert!(connections.ends_with("\nOK\n") && figure_after(&connections, "\nRan ") >= 10, "{connections}");
    println!("{report}{neutral} vendor-neutral tests passed");
}
