//! The cases of `edges.c`, on each link that they can take.

use crate::c_programs::{assert_lists_all, check_case};
use crate::harness::Link;

macro_rules! cases {
    ($($case:ident,)+) => {
        $(#[test]
        fn $case() {
            for fabric in Link::WITHOUT_CM.map(Link::fabric) {
                check_case(&fabric.start_case(&[], "edges", stringify!($case)).succeed());
            }
        })+

        #[test]
        fn every_case_is_listed() {
            assert_lists_all("edges", &[$(stringify!($case)),+]);
        }
    };
}

cases! {
    a_write_with_immediate_data_and_a_bad_rkey_fails_its_receive,
    a_target_that_serves_its_own_requests_fails_that_receive_too,
    a_longer_one_is_refused_before_it_takes_a_receive,
    a_window_of_type_2_cannot_be_bound_to_no_bytes,
    a_region_for_windows_must_be_writable,
    a_datagram_above_the_mtu_completes_and_is_not_sent,
    wall_clock_timestamps_keep_step_with_the_devices_clock,
    a_failed_completion_still_says_what_kind_of_request_it_was,
    the_refusal_of_ucxs_invalid_key_names_the_setting,
    an_empty_gid_entry_is_no_source_for_an_address_handle,
}
