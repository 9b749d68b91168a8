//! rdma-core's own test suite, as Debian ships it.

use std::collections::BTreeSet;
use std::path::Path;

use crate::harness::{Fabric, Process, require};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// pyverbs is installed for this interpreter alone.
const PYTHON: &str = "/usr/bin/python3";
/// One a line. The suite skips a case when the device lacks its feature, so losing a feature fails nothing there.
const MUST_PASS: &str = include_str!("rdma_core_cases.txt");

/// Runs the suite's own script, and prints the name of each case that passes.
const RUNNER: &str = "
import runpy, sys, unittest
unittest.TextTestResult.addSuccess = lambda _, case: print('\\npassed', case.id().removeprefix('tests.'), flush=True)
sys.argv = ['tests/run_tests.py', '-v']
sys.path.insert(0, 'tests')
runpy.run_path(sys.argv[0], run_name='__main__')
";

#[test]
fn its_suite_has_no_failure_and_passes_each_listed_case() {
    require("gunzip", "gzip");
    assert!(Path::new(SUITE).exists(), "this test needs {SUITE}: apt install rdma-core python3-pyverbs, with docs");
    let fabric = Fabric::new();
    Process::start(fabric.plain("cp").args(["-rL", SUITE, "tests"])).succeed();
    Process::start(fabric.plain("gunzip").args(["-r", "tests"])).succeed();

    // It exits with 1 after any failure or error.
    let run = fabric.start(&[PYTHON, "-c", RUNNER]).succeed();
    assert!(!run.stderr.contains("panicked"), "{}", run.stderr);
    let passed: BTreeSet<_> = run.stdout.lines().filter_map(|line| line.strip_prefix("passed ")).collect();
    let missing: Vec<_> = MUST_PASS.lines().filter(|case| !passed.contains(case)).collect();
    assert!(missing.is_empty(), "{}\nThese cases did not pass: {missing:#?}", run.stderr);
}
