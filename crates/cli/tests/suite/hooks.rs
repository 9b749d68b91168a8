//! Following pages beside allocators, runtimes, and other libraries that hook the same calls.

use std::path::Path;

use crate::c_programs::check_case;
use crate::harness::{Fabric, compile, require};

fn library(name: &str, package: &str) -> String {
    let path = format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH);
    assert!(Path::new(&path).exists(), "this test needs {name}: apt install {package}");
    path
}

/// `preload` is a pattern for `LD_PRELOAD`, in which `$LD_PRELOAD` is softfabric.
fn run(fabric: &Fabric, preload: &str, program: &str, case: &str) {
    let line = format!("LD_PRELOAD=\"{preload}\" exec {} {case}", fabric.install(&compile(program)));
    check_case(&fabric.start(&["sh", "-c", &line]).succeed());
}

/// With the library ahead of softfabric, and behind it.
fn run_beside(library: &str, program: &str, case: &str) {
    for preload in [format!("{library} $LD_PRELOAD"), format!("$LD_PRELOAD {library}")] {
        run(&Fabric::new(), &preload, program, case);
    }
}

const RANDOM: &str = "no_request_fails_on_intact_pages_or_is_served_on_new_ones";

#[test]
fn random_calls_keep_to_the_model_under_glibcs_allocator() {
    for seed in ["1", "2", "3"] {
        run(&Fabric::new().with_variable("SEED", seed), "$LD_PRELOAD", "random_pages", RANDOM);
    }
}

#[test]
fn random_calls_keep_to_the_model_under_jemalloc() {
    run_beside(&library("libjemalloc.so.2", "libjemalloc2"), "random_pages", RANDOM);
}

#[test]
fn random_calls_keep_to_the_model_under_tcmalloc() {
    run_beside(&library("libtcmalloc_minimal.so.4", "libtcmalloc-minimal4"), "random_pages", RANDOM);
}

#[test]
fn random_calls_keep_to_the_model_under_mimalloc() {
    run_beside(&library("libmimalloc.so.2", "libmimalloc2.0"), "random_pages", RANDOM);
}

#[test]
fn ucx_and_we_both_see_a_block_go_whichever_comes_first() {
    run_beside(&library("libucs.so.0", "ucx-utils"), "neighbours", "beside_ucx");
    run(&Fabric::new(), "$LD_PRELOAD", "neighbours", "beside_ucx");
    run(&Fabric::new(), "$LD_PRELOAD libc.so.6", "neighbours", "beside_ucx");
}

#[test]
fn libfabric_and_we_both_see_a_block_go_under_each_of_its_monitors() {
    library("libfabric.so.1", "libfabric-dev");
    for monitor in ["memhooks", "userfaultfd", "disabled"] {
        let fabric = Fabric::new().with_variable("FI_MR_CACHE_MONITOR", monitor);
        run(&fabric, "$LD_PRELOAD libc.so.6", "neighbours", "beside_libfabric");
    }
}

#[test]
fn protected_pages_work_under_address_sanitizer() {
    let preload = format!("$LD_PRELOAD {}", library("libasan.so.8", "libasan8"));
    run(&Fabric::new(), &preload, "pages", "protecting_private_pages_leaves_a_region_working");
}

/// No call is seen there.
#[test]
fn protected_pages_work_under_valgrind() {
    require("valgrind", "valgrind");
    let fabric = Fabric::new();
    let (program, case) = (fabric.install(&compile("pages")), "protecting_private_pages_leaves_a_region_working");
    check_case(&fabric.start(&["valgrind", "-q", "--tool=none", &program, case]).succeed());
}
