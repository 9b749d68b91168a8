//! Runs the cases of the C programs `tests/c/fabric_*.c` on the libfabric provider.

use crate::c_programs::check_case;
use crate::harness::{Fabric, Process, Recipe, Side};

const LIBFABRIC: Recipe = Recipe {
    compiler: "cc",
    files: &["runner.c", "fabric_rig.c", "runner.h", "fabric_rig.h"],
    libraries: &["-lfabric"],
    package: "libfabric-dev",
};

fn check(process: Process) {
    let finished = process.succeed();
    check_case(&finished);
}

fn one_host(program: &str, case: &str) {
    let (program, fabric) = (LIBFABRIC.build(program), Fabric::new());
    check(fabric.start(&[&fabric.install(&program), case]));
}

/// The target moves itself to the other host, which takes that host's administrator.
fn between(fabric: Fabric, program: &str, case: &str) {
    let program = fabric.install(&LIBFABRIC.build(program));
    let mut command = fabric.hosts().command(Side::Client, None, fabric.binary());
    fabric.prepare(&mut command).env("TARGET_HOST", fabric.hosts().namespace(Side::Server));
    check(Process::start(command.args(["run", "--", &program, case])));
}

fn two_hosts(program: &str, case: &str) {
    between(Fabric::on_two_hosts(), program, case);
}

fn lossy(program: &str, case: &str) {
    let fabric = Fabric::on_two_hosts();
    fabric.hosts().lose(2);
    between(fabric, program, case);
}

fn roce(program: &str, case: &str) {
    between(Fabric::on_two_hosts().with_variable("SOFTFABRIC_WIRE", "1"), program, case);
}

fn iwarp(program: &str, case: &str) {
    between(Fabric::on_two_hosts().with_link("iwarp"), program, case);
}

/// A module for each program and each case, and a test for each of the case's settings.
macro_rules! programs {
    ($($program:ident { $($case:ident: $($setting:ident)+,)+ })+) => {$(
        mod $program {
            $(mod $case {$(
                #[test]
                fn $setting() {
                    crate::libfabric_cases::$setting(stringify!($program), stringify!($case));
                }
            )+})+

            #[test]
            fn every_case_is_listed() {
                let output = std::process::Command::new(super::LIBFABRIC.build(stringify!($program))).output().unwrap();
                assert_eq!(String::from_utf8_lossy(&output.stdout), concat!($(stringify!($case), "\n"),+));
            }
        }
    )+};
}

programs! {
    fabric_guest {
        calls_fit_the_smallest_stack: one_host roce iwarp,
    }
    fabric_atomics {
        every_operation_on_every_datatype_agrees_with_c: one_host two_hosts,
        the_vector_and_message_forms_count_in_elements: one_host,
        one_element_too_many_is_refused_and_changes_nothing: one_host,
        a_bad_key_range_or_access_fails_and_changes_nothing: one_host,
        four_processes_that_add_to_the_same_elements_lose_nothing: one_host two_hosts,
        a_read_does_not_overtake_an_atomic: one_host,
    }
    fabric_cancel {
        a_cancelled_receive_leaves_its_buffer_and_the_message: one_host,
        a_cancel_after_the_match_changes_nothing: one_host,
        a_send_that_has_not_begun_can_be_cancelled: one_host,
        each_of_100000_races_ends_exactly_once: one_host,
    }
    fabric_contexts {
        each_transmit_context_reaches_each_receive_context: one_host two_hosts iwarp,
        endpoints_share_receives_and_report_on_their_own_queues: one_host,
    }
    fabric_control {
        hints_are_honoured: one_host,
        an_address_vector_keeps_what_it_is_given: one_host,
        calls_out_of_order_or_out_of_bounds_are_refused_with_a_reason: one_host,
        a_connection_carries_data_both_ways_and_shuts_down: one_host two_hosts iwarp,
        a_reject_carries_its_data: one_host two_hosts,
        a_send_to_nobody_fails: one_host,
        the_death_of_a_peer_fails_what_waits_for_it: one_host two_hosts,
        an_event_queue_returns_what_is_written_to_it: one_host,
        closing_a_domain_or_a_listener_leaves_nothing_running: one_host,
        ten_thousand_fabrics_and_domains_leave_nothing_behind: one_host,
        an_endpoint_inherits_a_reserved_address_and_its_domains_event_queue: one_host two_hosts iwarp,
        a_slot_that_a_newer_libfabric_adds_says_that_it_is_absent: one_host,
        endpoints_talk_over_ipv6: one_host,
        an_address_vector_keeps_scopes_and_mapped_addresses: one_host,
        either_family_of_ip_may_be_asked_for: one_host,
        an_asynchronous_address_vector_reports_each_failure_and_then_the_count: one_host,
        a_peers_next_request_comes_after_its_last_connection: one_host,
    }
    fabric_messages {
        every_size_arrives_whole_whether_expected_or_not: one_host two_hosts lossy iwarp,
        every_size_arrives_whole_on_a_connected_endpoint: one_host,
        tags_match_in_order_under_their_ignore_bits: one_host,
        a_message_longer_than_its_receive_is_truncated: one_host,
        a_receive_without_a_buffer_fails_only_when_bytes_come: one_host,
        a_buffer_in_steady_use_follows_its_address_to_new_pages: one_host two_hosts iwarp,
        a_buffer_in_steady_use_fails_its_receive_once_it_is_protected: one_host,
        a_message_can_be_peeked_claimed_and_discarded: one_host,
        a_directed_receive_takes_only_its_source: one_host,
        one_buffer_takes_many_messages_and_is_released_last: one_host,
        a_message_passes_a_flood_of_sends_and_the_receivers_memory_is_bounded: one_host two_hosts,
        a_message_passes_a_flood_of_injects: one_host,
        a_message_passes_more_long_sends_than_the_transmit_queue_holds: one_host iwarp,
        a_directed_receive_knows_its_source_by_any_of_its_addresses: two_hosts,
        datagrams_arrive_and_one_to_nobody_is_lost_quietly: one_host two_hosts,
        streams_that_start_at_once_in_both_directions_keep_their_order: one_host lossy iwarp,
        a_peer_that_leaves_while_it_connects_is_no_fault_of_the_listeners: one_host,
        an_inject_arrives_though_its_endpoint_closes_at_once: one_host lossy,
        an_inject_outlasts_a_slow_handshake_though_its_endpoint_closes: one_host,
        a_send_can_complete_on_delivery_or_on_the_match: one_host,
    }
    fabric_queues {
        each_format_holds_its_fields_and_no_more: one_host,
        selective_completion_hides_successes_and_counters_see_all: one_host,
        a_blocking_read_ends_by_an_entry_a_signal_or_its_timeout: one_host two_hosts,
        the_descriptor_wakes_a_program_that_sleeps_on_it: one_host,
        threads_share_an_endpoint: one_host,
        a_signal_handler_ends_every_blocking_call: one_host,
    }
    fabric_rma {
        reads_and_writes_reach_a_target_that_makes_no_call: one_host two_hosts iwarp,
        pieces_may_be_cut_differently_on_each_side: one_host two_hosts,
        a_write_with_data_is_reported_once_it_has_landed: one_host two_hosts iwarp,
        without_virtual_addresses_a_region_starts_at_zero: one_host,
        a_bad_key_fails_and_the_endpoint_goes_on: one_host two_hosts,
        a_key_that_the_program_chose_follows_its_newest_region: one_host two_hosts iwarp,
        a_target_counts_the_accesses_to_its_endpoint_and_to_a_region: one_host two_hosts,
        an_rma_endpoint_works_on_a_domain_that_was_opened_for_messages: one_host,
    }
}
