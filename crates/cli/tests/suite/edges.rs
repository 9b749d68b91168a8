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
    a_datagram_above_the_mtu_fails,
    a_datagram_that_does_not_fit_is_dropped_and_leaves_the_receive,
    a_write_on_ud_is_posted_and_fails_in_its_turn,
    the_lkey_of_a_read_or_atomic_counts_only_once_it_is_answered,
    an_lkey_serves_as_rkey,
    a_region_of_no_bytes_serves_only_requests_for_none,
    a_window_of_type_2_shows_the_key_that_it_was_bound_with,
    reregistration_tells_bad_input_from_a_refused_command,
    wall_clock_timestamps_keep_step_with_the_devices_clock,
    a_failed_completion_still_says_what_kind_of_request_it_was,
    the_refusal_of_ucxs_invalid_key_names_the_setting,
    an_empty_gid_entry_is_no_source_for_an_address_handle,
}
