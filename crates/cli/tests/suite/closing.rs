//! Runs `tests/c/closing.c` on each link.

use crate::c_programs::{assert_lists_all, check_case};
use crate::harness::Link;

const CASE: &str = "five_hundred_opens_and_closes_leave_nothing";
/// glibc would otherwise keep the stacks and the malloc arenas of threads that have ended.
const NO_CACHES: &str = "glibc.pthread.stack_cache_size=0:glibc.malloc.arena_max=1";

fn leaves_nothing(link: Link) {
    let fabric = link.fabric().with_variable("GLIBC_TUNABLES", NO_CACHES);
    check_case(&fabric.start_case(&[], "closing", CASE).succeed());
    fabric.assert_nothing_stays_behind();
}

#[test]
fn opens_and_closes_leave_nothing_on_one_host() {
    leaves_nothing(Link::OneHost);
}

#[test]
fn opens_and_closes_leave_nothing_on_infiniband() {
    leaves_nothing(Link::InfiniBand);
}

#[test]
fn opens_and_closes_leave_nothing_on_roce() {
    leaves_nothing(Link::Roce);
}

#[test]
fn opens_and_closes_leave_nothing_on_iwarp() {
    leaves_nothing(Link::Iwarp);
}

#[test]
fn every_case_is_listed() {
    assert_lists_all("closing", &[CASE]);
}
