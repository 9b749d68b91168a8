//! Runs each case of the C programs in `tests/c` as a test of its own.

use crate::harness::{Fabric, Finished, compile};

fn run_case(program: &str, case: &str) -> Fabric {
    let program = compile(program);
    let fabric = Fabric::new();
    check_case(&fabric.start(&[&fabric.install(&program), case]).succeed());
    fabric
}

/// Holds stderr to what the case announced through `stderr_names`.
pub fn check_case(finished: &Finished) {
    let (stderr, stdout) = (finished.stderr.to_lowercase(), finished.stdout.to_lowercase());
    for line in stdout.lines() {
        let fact = line.strip_prefix("stderr names: ").unwrap_or_else(|| panic!("stray output on stdout: {line}"));
        assert!(stderr.contains(fact), "stderr lacks {fact:?}:\n{}", finished.stderr);
    }
    assert!(!stderr.contains("panicked") && (stderr.is_empty() || !stdout.is_empty()), "{}", finished.stderr);
}

pub fn assert_lists_all(program: &str, listed: &[&str]) {
    let output = std::process::Command::new(compile(program)).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().collect::<Vec<_>>(), listed);
}

/// A module for each program and a test for each case. `=> method` goes on to check the fabric.
macro_rules! programs {
    ($($program:ident { $($case:ident $(=> $then:ident)?,)+ })+) => {$(
        mod $program {
            $(
                #[test]
                fn $case() {
                    super::run_case(stringify!($program), stringify!($case))$(.$then())?;
                }
            )+

            #[test]
            fn every_case_is_listed() {
                super::assert_lists_all(stringify!($program), &[$(stringify!($case)),+]);
            }
        }
    )+};
}

programs! {
    connections {
        a_connection_carries_56_bytes_out_and_196_back,
        a_reject_carries_148_bytes_and_status_28,
        an_explained_reject_between_listeners_gets_no_line,
        a_datagram_lookup_carries_180_bytes_out_and_136_back,
        where_nobody_listens_the_status_is_8,
        depths_are_negotiated_and_retry_counts_have_three_bits,
        options_reach_the_peer_only_if_set_before_the_route,
        the_destination_shows_before_it_is_resolved,
        calls_that_linux_refuses_are_refused,
        a_withdrawn_request_has_no_event_and_cannot_be_accepted,
        the_handshake_carries_a_programs_vendor_options,
        queue_pairs_may_share_the_completion_queues_of_the_first,
        making_a_queue_fails_with_the_errno_of_the_verb,
        each_family_of_calls_replaces_a_stale_errno,
        a_port_has_one_owner_unless_all_share_it,
        requests_beyond_the_backlog_wait_and_end_with_their_listener,
        a_request_beyond_all_that_may_wait_is_rejected,
        an_event_moves_with_its_id_and_ends_with_it,
        both_sides_see_one_disconnect_and_then_the_end_of_timewait,
        destroying_an_id_waits_for_its_events_and_says_so,
        a_destroyed_channel_is_not_taken_for_an_inherited_one,
        a_wait_that_comes_just_after_another_thread_destroyed_the_channel_sleeps,
        a_thread_that_waits_for_an_event_can_be_cancelled,
        a_death_disconnects_and_rejects_and_frees_the_port,
        ports_and_connections_outlive_the_agent,
        a_peer_that_dies_before_it_rejoins_is_disconnected,
    }
    costs {
        a_small_send_makes_no_system_call_and_no_allocation,
        a_small_send_through_the_wr_calls_makes_none_either,
        steady_writes_come_to_need_no_kernel_copy_and_no_allocation,
        an_idle_programs_threads_stay_asleep,
    }
    deviceless {
        values_have_their_usual_texts,
        rates_convert_both_ways,
        an_attribute_file_is_read_without_its_newline,
        every_library_name_leads_to_one_instance,
        probes_for_other_cards_fail_silently,
        a_call_that_needs_a_driver_says_so,
    }
    events {
        each_arming_gives_one_event,
        arming_for_solicited_events_ignores_other_messages,
        a_failed_completion_counts_as_solicited,
        descriptors_can_be_made_non_blocking_and_close_on_exec,
        edge_triggered_epoll_misses_no_message,
        one_channel_tells_its_queues_apart,
        the_first_message_in_rtr_raises_an_event,
        destroying_a_cq_waits_for_its_events_to_be_acknowledged,
        a_thread_that_waits_for_events_can_be_cancelled,
        a_pending_cancellation_waits_until_a_control_call_has_returned,
    }
    hooks {
        a_signals_handler_may_change_a_region_whatever_it_interrupts,
        a_childs_unmap_counts_only_if_it_shares_the_memory,
        a_thread_may_be_cancelled_in_a_call_on_a_region,
        the_calls_keep_their_results_and_errno,
        an_unmap_waits_for_a_copy_that_has_stalled,
        a_peer_that_reads_during_a_replacement_never_gets_the_new_page,
    }
    failures {
        a_wrong_queue_pair_number_exceeds_the_retries,
        a_wrong_gid_exceeds_the_retries,
        a_wrong_psn_exceeds_the_retries,
        a_peer_on_another_fabric_is_out_of_reach,
        a_peer_that_never_gets_ready_exceeds_the_retries,
        a_destroyed_peer_exceeds_the_retries,
        unlike_mtus_fail_a_message_longer_than_the_smaller,
        a_send_without_a_receive_fails_when_rnr_retry_is_0,
        rnr_retries_run_out_by_the_peers_timer,
        an_unknown_rkey_fails_both_sides,
        an_unknown_rkey_fails_through_the_wr_calls,
        the_rkey_of_a_deregistered_region_stays_dead,
        an_unknown_lkey_fails_locally,
        a_scatter_entry_may_not_pass_the_end_of_its_region,
        a_write_may_not_pass_the_end_of_the_region,
        a_write_may_not_start_before_the_region,
        a_refusal_is_explained_on_each_side_with_the_others_facts,
        a_range_may_not_wrap_around_the_address_space,
        a_local_region_of_another_domain_fails,
        a_remote_region_of_another_domain_fails,
        a_write_needs_the_regions_flag,
        a_read_needs_the_regions_flag,
        an_atomic_needs_the_regions_flag,
        a_read_needs_local_write_access,
        a_write_needs_the_queue_pairs_flag,
        an_atomic_must_be_aligned,
        a_receive_too_short_for_a_small_send_fails_both_sides,
        a_receive_too_short_for_a_large_send_fails_both_sides,
        a_receive_with_an_unknown_lkey_fails_both_sides,
        an_error_flushes_both_queues_in_order_and_a_reset_revives_them,
        moving_to_the_error_state_flushes_without_a_line,
        a_send_cq_that_overruns_raises_an_event,
        a_receive_cq_that_overruns_raises_an_event,
    }
    limits {
        each_count_of_queues_can_be_reached_and_not_passed,
        each_other_count_can_be_reached_and_not_passed,
        each_size_can_be_reached_and_not_passed,
        the_depths_of_reads_can_be_reached_and_not_passed,
        a_read_scatters_over_max_sge_rd_entries_and_no_more,
        the_count_of_multicast_groups_can_be_reached_and_not_passed,
        the_count_of_a_groups_members_can_be_reached_and_not_passed,
        ten_thousand_queue_pairs_work_and_take_under_16_kib_each,
        memory_returns_to_under_16_kib_each_after_a_burst_on_4000_queue_pairs,
        a_hundred_thousand_regions_are_each_reached_by_their_key,
        sixty_four_processes_connect_all_to_all,
        sixty_four_processes_take_under_7_kib_of_page_tables_for_each_peer,
    }
    memory {
        a_window_opens_its_range_alone_and_holds_its_region,
        a_type_1_window_serves_its_whole_domain_until_it_is_bound_to_nothing,
        a_type_2_window_serves_one_queue_pair,
        a_local_invalidate_closes_a_window,
        a_send_with_invalidate_closes_a_window_and_names_it,
        reregistration_moves_a_region_and_changes_its_access,
        reregistration_moves_a_region_to_another_domain,
        a_region_is_named_by_its_iova_and_not_by_its_address,
        an_implicit_region_covers_memory_mapped_later,
        a_write_to_an_unmapped_page_fails,
        a_send_from_an_absent_page_fails,
        a_receive_into_an_absent_page_fails,
        an_atomic_on_an_absent_page_fails,
        advice_faults_pages_in_and_refuses_unmapped_ones,
        device_memory_is_reached_by_copies_and_by_a_zero_based_region,
        a_null_region_swallows_writes_and_reads_as_zeroes,
        an_atomic_write_stores_eight_aligned_bytes,
        a_flush_needs_the_regions_flag,
    }
    ordering {
        a_chain_runs_in_order_and_reports_only_signalled_requests,
        chained_writes_land_in_order_up_to_a_bad_one,
        a_batch_of_wr_calls_runs_in_order,
        an_aborted_batch_posts_nothing,
        a_fenced_send_carries_what_the_read_before_it_fetched,
        inline_data_is_copied_at_the_post_though_the_send_waits,
        a_send_without_a_receive_resumes_with_no_further_call_and_holds_back_what_follows,
        a_send_to_a_peer_not_yet_ready_is_retried_with_no_further_call,
        the_last_byte_of_a_write_lands_last,
        a_send_can_be_polled_once_the_write_after_it_has_landed,
        a_queue_pair_may_be_its_own_peer,
        a_read_sees_an_unpolled_send,
        an_atomic_sees_an_unpolled_send,
        a_write_replaces_an_unpolled_send,
        a_large_send_replaces_an_unpolled_send,
        a_read_on_another_qp_sees_an_unpolled_send,
        an_atomic_on_another_qp_sees_an_unpolled_send,
        a_write_on_another_qp_replaces_an_unpolled_send,
        a_large_send_on_another_qp_replaces_an_unpolled_send,
        a_write_replaces_an_unpolled_send_that_is_second_in_its_queue,
        deregistration_leaves_an_unpolled_send_in_its_buffer,
        an_unpolled_send_outlives_the_senders_queue_pair,
    }
    progress {
        a_receive_is_not_starved_by_later_send_completions,
        a_send_completes_before_the_reply_to_it,
        a_send_that_waited_for_a_receive_completes_before_the_reply,
        a_sender_that_sleeps_in_poll_after_a_stream_gets_one_event,
        a_sender_that_sleeps_in_get_cq_event_after_a_stream_gets_one_event,
        an_epoll_server_on_200_channels_loses_no_event,
    }
    queues {
        resizing_a_cq_keeps_its_completions_and_makes_room,
        a_timestamp_tells_when_the_work_ended_not_when_it_was_polled,
        sqd_finishes_what_was_posted_and_holds_the_rest_until_rts,
        a_waiting_send_is_flushed_once_its_queue_pair_has_refused_a_request,
        a_parent_domain_shares_its_regions_and_holds_its_thread_domain,
    }
    refusals {
        roce_needs_a_grh,
        a_source_gid_index_needs_an_entry,
        a_missing_attribute_is_named_with_its_transition,
        a_forbidden_attribute_is_named,
        every_required_attribute_is_required_and_a_refusal_changes_nothing,
        a_state_cannot_be_skipped,
        values_outside_an_enum_are_refused,
        sends_need_a_queue_pair_that_is_ready,
        too_much_inline_data_is_refused,
        too_many_scatter_entries_are_refused,
        unsignalled_sends_fill_the_queue,
        slots_are_free_only_once_a_later_completion_is_polled,
        a_full_receive_queue_is_refused,
        remote_write_and_atomic_access_need_local_write,
        a_region_needs_pages_that_allow_its_access,
        what_is_in_use_cannot_be_destroyed,
        a_repeated_refusal_does_not_flood_stderr,
        quiet_leaves_no_line,
    }
    resources {
        connecting_and_sending_need_no_descriptor,
        a_completion_event_needs_no_descriptor,
        connecting_and_sending_need_no_address_space,
        creating_a_queue_without_memory_is_enomem_and_works_again_later,
        a_file_size_limit_of_100_mib_is_enough,
        an_address_space_of_1_gib_is_enough,
        a_connection_works_quietly_while_the_agent_is_stopped,
        a_connection_works_quietly_after_the_agent_is_killed,
    }
    shared_queues {
        the_limit_raises_one_event_and_disarms,
        a_failed_queue_pair_reports_its_last_wqe_and_leaves_the_receives,
        resizing_keeps_the_receives_in_order,
        an_unpolled_cq_holds_up_no_receive_of_another,
        a_sender_killed_under_load_loses_no_receive,
        one_xrc_receiver_serves_the_queues_of_two_processes,
        a_message_is_refused_as_soon_as_it_outgrows_a_forwarded_receive,
        an_xrc_request_reaches_the_memory_and_the_receives_of_the_queues_process,
        another_process_opens_an_xrc_receiver_connects_it_and_keeps_it_alive,
        a_queue_of_another_xrc_domain_is_out_of_reach,
        an_xrc_receiver_lasts_until_its_last_handle_is_closed,
    }
    stopped {
        small_writes_to_a_stopped_poller_succeed_and_none_lands_late,
        medium_writes_to_a_stopped_poller_succeed_and_none_lands_late,
        large_writes_to_a_stopped_poller_succeed_and_none_lands_late,
        small_writes_to_a_stopped_pollers_file_succeed_and_none_lands_late,
        large_writes_to_a_stopped_pollers_file_succeed_and_none_lands_late,
        small_reads_from_a_stopped_poller_succeed_and_none_lands_late,
        large_reads_from_a_stopped_poller_succeed_and_none_lands_late,
        small_sends_to_a_stopped_poller_arrive_once_and_in_order,
        large_sends_to_a_stopped_poller_arrive_once_and_in_order,
        small_sends_to_a_stopped_pollers_shared_queue_arrive_once_and_in_order,
        large_sends_to_a_stopped_pollers_shared_queue_arrive_once_and_in_order,
        datagrams_to_a_stopped_poller_arrive_once_and_in_order,
        atomics_on_a_stopped_poller_each_happen_once,
        a_stopped_target_takes_as_many_sends_as_it_has_posted_receives,
        a_stopped_client_blocks_no_atomic_on_another_region_of_a_sleeper,
        a_stopped_client_blocks_no_atomic_on_another_region_of_a_poller,
        a_stopped_client_blocks_no_atomic_on_the_same_word_of_a_sleeper,
        a_stopped_client_blocks_no_atomic_on_the_same_word_of_a_poller,
        a_stopped_sender_holds_up_no_datagram_of_another,
    }
    streams {
        large_copies_are_whole_with_a_target_that_polls,
        large_copies_are_whole_with_a_target_that_sleeps,
        a_target_stopped_while_it_helps_neither_blocks_a_write_nor_copies_later,
        a_stream_of_small_sends_arrives_in_order_whatever_the_size_of_a_poll,
        repeated_writes_to_shared_memory_stop_at_the_end_of_the_region,
        repeated_writes_to_shared_memory_stop_at_deregistration,
        repeated_writes_to_shared_memory_stop_when_the_queue_pair_forbids_them,
        a_queue_pair_can_be_destroyed_after_an_unpolled_buffer_is_unmapped,
        a_region_can_be_deregistered_after_an_unpolled_buffer_is_unmapped,
        a_cq_can_be_resized_after_an_unpolled_buffer_is_unmapped,
        a_cq_can_be_armed_after_an_unpolled_buffer_is_unmapped,
        sends_can_fill_a_cq_after_an_unpolled_buffer_is_unmapped,
        a_peer_can_overrun_a_cq_after_an_unpolled_buffer_is_unmapped,
    }
    survival {
        a_peer_killed_at_any_moment_fails_the_survivors_requests_and_nothing_else => assert_nothing_stays_behind,
        a_request_to_an_ended_peer_waits_for_its_timers_or_a_second,
        a_send_succeeds_though_its_receiver_ends_at_the_event,
        a_write_succeeds_though_its_receiver_ends_at_the_event,
        a_stopped_peer_holds_up_no_call,
        a_peer_killed_while_it_reads_does_not_block_another_peers_messages,
        no_write_lands_after_deregistration_returns,
        a_peer_that_has_called_exec_is_gone,
        a_child_does_not_keep_its_dead_parent_alive,
        fork_and_system_leave_the_parent_working,
        a_child_can_open_the_device_for_itself_and_talk_to_its_parent,
        threads_may_share_a_queue_pair_and_a_cq,
        atomics_from_two_processes_lose_no_update,
    }
    transfers {
        every_opcode_moves_every_byte,
        scatter_lists_move_every_byte,
        inline_requests_move_every_byte,
        inline_lists_move_every_byte,
        the_wr_calls_move_every_byte,
        the_wr_calls_move_scatter_lists,
        the_wr_calls_move_inline_data,
        the_wr_calls_move_inline_lists,
        a_region_may_lie_on_the_stack,
        a_region_may_lie_in_static_memory,
        a_region_may_lie_in_shared_anonymous_memory,
        a_region_may_lie_in_a_memfd,
        a_region_may_lie_in_a_shared_file_mapping,
        a_region_stays_with_its_file_when_another_takes_the_name,
        a_region_in_a_private_file_mapping_leaves_the_file_alone,
        transfers_work_where_process_vm_calls_are_denied,
        transfers_work_through_proc_mem_when_chosen,
        a_sleeping_target_is_written_and_read,
        a_stopped_target_is_written_and_read,
    }
    unreliable {
        uc_sends_and_writes_but_does_not_read,
        uc_drops_a_send_without_a_receive_and_goes_on,
        a_datagram_can_be_answered_from_its_completion_and_grh,
        a_wrong_qkey_is_dropped_and_the_high_bit_means_ones_own,
        a_slow_receiver_loses_datagrams_and_does_not_hold_their_sender,
        senders_that_take_turns_complete_receives_in_order,
        senders_that_race_complete_receives_in_order,
        multicast_reaches_each_member_once_until_it_detaches,
    }
}
