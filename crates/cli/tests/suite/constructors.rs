//! Calls from a library's constructor and destructor, under `dlopen`, `dlclose` and `exit`.

use crate::c_programs::check_case;
use crate::harness::{Finished, Link, Recipe, Side};

struct Program {
    name: &'static str,
    recipe: Recipe,
    plugin_flags: &'static [&'static str],
}

/// Its plugin names none of our libraries, so at `exit` our own destructors may have run before the plugin's.
const VERBS: Program = Program {
    name: "constructors",
    recipe: Recipe {
        compiler: "cc",
        files: &["runner.c", "rig.c", "runner.h", "rig.h", "ids.h", "plugin.h"],
        libraries: &["-rdynamic", "-lrdmacm", "-libumad", "-libverbs"],
        package: "libibverbs-dev",
    },
    plugin_flags: &["-shared", "-fPIC"],
};

/// libfabric cannot be called after its own destructor, so this plugin depends on it.
const LIBFABRIC: Program = Program {
    name: "fabric_constructors",
    recipe: Recipe {
        compiler: "cc",
        files: &["runner.c", "fabric_rig.c", "runner.h", "fabric_rig.h", "plugin.h"],
        libraries: &["-rdynamic", "-lfabric"],
        package: "libfabric-dev",
    },
    plugin_flags: &["-shared", "-fPIC", "-Wl,--no-as-needed", "-lfabric"],
};

fn run(link: Link, flags: &[&str], program: &Program, case: &str) -> Finished {
    let fabric = link.fabric();
    let plugin = Recipe { files: &[], libraries: program.plugin_flags, ..program.recipe }.build("plugin");
    let plugin = format!("PLUGIN={}", fabric.install(&plugin));
    fabric
        .start_on(Side::Server, flags, &["env", &plugin, &fabric.install(&program.recipe.build(program.name)), case])
        .finish()
}

macro_rules! cases {
    ($($program:ident { $($case:ident: $links:expr,)+ })+) => {$($(
        #[test]
        fn $case() {
            for link in $links {
                let finished = run(link, &[], &$program, stringify!($case));
                assert!(finished.status.success(), "{link:?}: {finished:?}");
                check_case(&finished);
            }
        }
    )+)+};
}

cases! {
    VERBS {
        a_constructor_opens_the_device_and_a_destructor_closes_it: Link::ALL,
        two_processes_connect_read_send_and_close: Link::ALL,
        rsockets_connect_sleep_and_close: Link::ALL,
        sysfs_is_read: Link::ALL,
        a_mad_is_answered: [Link::InfiniBand],
        another_thread_registers_and_sends_meanwhile: Link::ALL,
    }
    LIBFABRIC {
        our_provider_carries_a_message: Link::ALL,
        the_verbs_provider_carries_a_message: Link::ALL,
    }
}

#[test]
fn calls_are_traced_checked_and_captured() {
    let (flags, case) =
        (["--trace", "--check", "--capture", "all.pcapng"], "two_processes_connect_read_send_and_close");
    for link in Link::ALL {
        let finished = run(link, &flags, &VERBS, case);
        let accepts = finished.stderr.matches("rdma_accept(").count();
        assert!(finished.status.success() && accepts == 4, "{link:?}: {}", finished.stderr);
    }
}

#[test]
fn a_finding_on_our_own_thread_gets_its_backtrace() {
    let finished = run(Link::OneHost, &["--check"], &VERBS, "a_missing_poll_is_found");
    let is_traced = finished.stderr.contains("poll-missing") && finished.stderr.contains("in_plugin");
    assert!(finished.status.code() == Some(66) && is_traced && !finished.stderr.contains("FAILED"), "{finished:?}");
}
