//! Runs `daemons.c`, `pages.c` and `waiting.c`, each case on the links that it concerns, and checks the settings.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use crate::c_programs::check_case;
use crate::harness::Link::{self, *};
use crate::harness::{Fabric, Process, compile, is_root};

fn as_user(link: Link, program: &str, case: &str) {
    check_case(&link.fabric().start_case(&[], program, case).succeed());
}

/// Once as usual, and once as in a container whose seccomp profile denies cross-memory attach.
fn however_memory_is_reached(link: Link, program: &str, case: &str) {
    as_user(link, program, case);
    let fabric = link.fabric();
    let words = ["env", "DENY_CROSS_MEMORY=1", &fabric.install(&compile(program)), case];
    check_case(&fabric.start_on(crate::harness::Side::Server, &[], &words).succeed());
}

/// The binary lies in a home that only root can enter. Other users cannot run these cases.
fn as_root(link: Link, program: &str, case: &str) {
    if !is_root() {
        return eprintln!("{case} is left out: it needs root");
    }
    let fabric = link.fabric();
    chown(fabric.home(), Some(0), Some(0)).unwrap();
    fs::set_permissions(fabric.home(), fs::Permissions::from_mode(0o700)).unwrap();
    let mut command = match link {
        OneHost | InfiniBand => Command::new(fabric.binary()),
        Roce | Iwarp => fabric.hosts().command(crate::harness::Side::Server, None, fabric.binary()),
    };
    fabric.prepare(&mut command).args(["run", "--", &fabric.install(&compile(program)), case]);
    check_case(&Process::start(&mut command).succeed());
}

fn as_root_if_possible(link: Link, program: &str, case: &str) {
    if is_root() { as_root(link, program, case) } else { as_user(link, program, case) }
}

macro_rules! programs {
    ($($program:ident { $($case:ident: $run:ident $links:expr,)+ })+) => {$(
        mod $program {
            use super::*;

            $(
                #[test]
                fn $case() {
                    $links.into_iter().for_each(|link| $run(link, stringify!($program), stringify!($case)));
                }
            )+

            #[test]
            fn every_case_is_listed() {
                crate::c_programs::assert_lists_all(stringify!($program), &[$(stringify!($case)),+]);
            }
        }
    )+};
}
pub(crate) use programs;

programs! {
    daemons {
        closed_standard_streams_stay_closed: as_user Link::ALL,
        files_that_take_our_numbers_are_left_alone: as_user Link::ALL,
        a_write_to_a_mapped_file_keeps_the_writers_lock: as_user [OneHost],
        registering_and_a_first_write_need_no_descriptor: as_user Link::ALL,
        the_process_ends_with_its_last_thread_and_no_sooner: as_user Link::ALL,
        our_threads_and_the_agent_inherit_no_pinning_or_policy: as_root_if_possible [OneHost, Roce],
        calls_fit_the_smallest_stack: as_user Link::ALL,
        exit_from_a_signals_handler_ends_the_process: as_user [Roce],
        ten_thousand_channels_ids_and_contexts_leave_nothing: as_user [OneHost],
        everything_opens_after_setuid: as_root Link::ALL,
        a_server_that_drops_privileges_keeps_its_fabric: as_root Link::ALL,
        registering_works_in_a_chroot: as_root Link::ALL,
        mlockall_makes_little_of_our_memory_resident: as_root Link::ALL,
        a_subreaper_can_wait_for_all_its_children: as_user [OneHost],
        a_subreaper_does_not_wait_for_the_agent_that_its_child_started: as_user [OneHost],
        an_adopted_agent_ends_when_a_system_call_waits_for_it: as_user [OneHost],
        an_adopted_agent_ends_when_its_parent_waits_with_sigchld_ignored: as_user [OneHost],
    }
    pages {
        a_write_reaches_no_lost_page: however_memory_is_reached Link::WITHOUT_CM,
        a_read_reaches_no_lost_page: however_memory_is_reached Link::WITHOUT_CM,
        an_atomic_reaches_no_lost_page: however_memory_is_reached Link::WITHOUT_CM,
        a_receive_reaches_no_lost_page: however_memory_is_reached Link::WITHOUT_CM,
        a_send_takes_nothing_from_a_lost_page: however_memory_is_reached Link::WITHOUT_CM,
        a_read_puts_nothing_in_a_lost_page: however_memory_is_reached Link::WITHOUT_CM,
        protecting_private_pages_leaves_a_region_working: however_memory_is_reached Link::WITHOUT_CM,
        calls_that_take_no_page_leave_a_region_working: however_memory_is_reached Link::WITHOUT_CM,
        registering_faults_pages_in_unless_it_is_on_demand: as_user [OneHost],
        registering_fails_where_pages_cannot_be_had: as_user [OneHost],
        the_other_pages_of_a_region_go_on_working_and_new_ones_can_be_registered: however_memory_is_reached Link::WITHOUT_CM,
        a_completed_send_is_in_place_and_never_lands_again: however_memory_is_reached Link::WITHOUT_CM,
        a_write_that_loses_its_later_pages_fails_in_its_turn_at_an_undumpable_target: as_user [OneHost],
    }
    waiting {
        a_signal_interrupts_a_synchronous_connect: as_user [OneHost, Iwarp],
        a_name_that_does_not_resolve_gives_the_resolvers_code: as_user [OneHost],
        an_event_without_private_data_has_a_null_pointer: as_user [Iwarp],
        a_synchronous_listener_ends_before_the_ids_that_it_gave: as_user [OneHost],
        a_reply_whose_handshake_has_failed_establishes_nothing: as_user [OneHost],
        disconnected_waits_for_the_peers_program: as_user [OneHost, Roce],
        an_xrc_domain_exists_while_some_process_has_it_open: as_user [OneHost],
        a_stopped_agent_delays_no_call_for_long: as_user [OneHost],
        an_agent_that_is_a_thread_raises_its_descriptor_limit: as_user [OneHost],
        an_agent_at_its_hard_limit_says_so: as_user [OneHost],
    }
}

#[test]
fn calls_fit_the_smallest_stack_while_they_are_traced_checked_and_captured() {
    for link in Link::ALL {
        let flags = ["--trace", "--check", "--capture", "traffic.pcapng"];
        let finished = link.fabric().start_case(&flags, "daemons", "calls_fit_the_smallest_stack").finish();
        // The case frees nothing, and the findings' backtraces must lead through the lent stack.
        assert!(finished.status.code() == Some(66) && finished.stderr.contains("make_many_calls"), "{finished:?}");
    }
}

#[test]
fn a_switch_takes_yes_and_no_and_refuses_the_rest_by_name() {
    let fabric = Fabric::new();
    let run = |variable, value| Process::start(fabric.command(&[], &["ibv_devinfo"]).env(variable, value)).finish();
    for (words, traces) in [(["1", "yes", "TRUE", "on"], true), (["0", "No", "false", "off"], false)] {
        for word in words {
            let finished = run("SOFTFABRIC_TRACE", word);
            assert!(finished.status.success() && finished.stderr.contains("ibv_open_device") == traces, "{finished:?}");
        }
    }
    for variable in
        ["SOFTFABRIC_TRACE", "SOFTFABRIC_QUIET", "SOFTFABRIC_CHECK", "SOFTFABRIC_WIRE", "SOFTFABRIC_LOCAL_ONLY"]
    {
        let refused = run(variable, "maybe");
        assert!(
            !refused.status.success() && refused.stderr.contains(&format!("{variable} is \"maybe\"")),
            "{refused:?}"
        );
    }
}

#[test]
fn the_capture_variable_writes_to_nothing_but_a_capture() {
    let fabric = Fabric::new();
    Process::start(fabric.plain("sh").args(["-c", "mkfifo pipe; echo mine >notes"])).succeed();
    for (file, reason) in [("pipe", "not a regular file"), ("notes", "something other than a capture")] {
        let refused = Process::start(fabric.command(&[], &["ibv_devinfo"]).env("SOFTFABRIC_CAPTURE", file)).finish();
        assert!(!refused.status.success() && refused.stderr.contains(reason), "{refused:?}");
    }
    assert_eq!(fs::read_to_string(fabric.home().join("notes")).unwrap(), "mine\n");
}
