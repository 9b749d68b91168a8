//! Drives seeded random sequences of calls through the engine and through a reference model, and compares what each
//! call returns, every completion and its order, every state and every byte. Here one thread makes one call at a time;
//! `two_processes` has many requests in flight at once.
//!
//! `MODEL_SEED=N` replays one sequence; `MODEL_SEEDS=N` runs the first N.

mod calls;
mod connector;
mod generate;
mod hosts;
mod reference;
mod subject;
mod two_processes;

use std::collections::BTreeSet;
use std::env;
use std::ops::Range;

use softfabric_engine::{Launch, LinkKind, Settings, Transport};

use generate::Generator;
use subject::Subject;

const CALLS: usize = 150;

/// What carries the requests between the two sides.
pub struct Link {
    pub settings: [Settings; 2],
    pub gid_indexes: [u8; 2],
    /// Each side's network namespace, or none.
    pub hosts: &'static [std::fs::File],
    pub transports: &'static [Transport],
    /// The `timeout` attribute: long enough for any answer, and short because unanswered requests wait it out.
    pub ack_timeout: u8,
}

fn number_in(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().expect(variable))
}

/// The first `count`, unless the environment asks for others.
fn seeds(count: u64) -> Range<u64> {
    number_in("MODEL_SEED").map_or(0..number_in("MODEL_SEEDS").unwrap_or(count), |seed| seed..seed + 1)
}

/// Returns the kinds of completion and of refusal that came up.
fn explore(link: &Link, count: u64) -> BTreeSet<String> {
    // SAFETY: every reader of the environment in this program goes through `std::env`, which locks it.
    unsafe { env::set_var("SOFTFABRIC_QUIET", "1") };
    let mut seen = BTreeSet::new();
    for seed in seeds(count) {
        // The wire has no packet for a send with invalidate on UC.
        let mut generator = Generator::new(seed, !link.settings[0].always_wire);
        let (mut subject, mut model) = Subject::open(link, &generator.layout(link.transports));
        let mut history = Vec::new();
        for _ in 0..CALLS {
            let call = generator.call(&model);
            history.push(format!("{call:?}"));
            if let Err(difference) = subject.compare(&call, &mut model, &mut seen) {
                panic!("{}\n\nMODEL_SEED={seed}, after the last call: {difference}", history.join("\n"));
            }
        }
        subject.close();
    }
    seen
}

#[test]
fn the_same_host_link_agrees_with_the_model() {
    let fabric = format!("model-{}", std::process::id()).parse().unwrap();
    let settings = Settings {
        fabric,
        launch: Launch::Thread,
        local_only: true,
        always_wire: false,
        ..Settings::from_environment().unwrap()
    };
    let transports = &[Transport::Rc, Transport::Uc, Transport::Ud];
    let seen = explore(
        &Link { settings: [settings.clone(), settings], gid_indexes: [1, 1], hosts: &[], transports, ack_timeout: 1 },
        300,
    );

    let expected = "Send Write Read FetchAdd CompareSwap Bind Invalidate Receive ReceiveWrite WITH_IMM WITH_INV GRH \
        LocalLength LocalProtection Flushed WindowBind RemoteInvalidRequest RemoteAccess RemoteOperation RetryExceeded \
        RnrRetryExceeded Invalid Full Busy";
    assert_reached(&seen, expected);
}

fn assert_reached(seen: &BTreeSet<String>, expected: &str) {
    let missing: Vec<_> = expected.split(' ').filter(|kind| !seen.contains(*kind)).collect();
    assert!(missing.is_empty() || number_in("MODEL_SEED").is_some(), "no sequence reached {missing:?}");
}

#[test]
fn roce_between_two_hosts_agrees_with_the_model() {
    if hosts::is_isolated("roce_between_two_hosts_agrees_with_the_model") {
        let (hosts, gid_indexes) = hosts::join_two();
        let settings = ["near", "far"].map(|fabric| Settings {
            fabric: fabric.parse().unwrap(),
            launch: Launch::Thread,
            local_only: false,
            always_wire: true,
            ..Settings::from_environment().unwrap()
        });
        let transports = &[Transport::Rc, Transport::Uc, Transport::Ud];
        // An unanswered request waits out the ACK timeout's floor, so fewer runs fit.
        explore(&Link { settings, gid_indexes, hosts: Vec::from(hosts).leak(), transports, ack_timeout: 1 }, 60);
    }
}

fn explore_iwarp(gid_indexes: [u8; 2], hosts: &'static [std::fs::File]) {
    let settings = [0, 1].map(|side| Settings {
        link: LinkKind::Iwarp,
        fabric: format!("model-iwarp-{}-{side}", std::process::id()).parse().unwrap(),
        launch: Launch::Thread,
        local_only: hosts.is_empty(),
        ..Settings::from_environment().unwrap()
    });
    let seen = explore(&Link { settings, gid_indexes, hosts, transports: &[Transport::Rc], ack_timeout: 1 }, 150);
    assert_reached(
        &seen,
        "Send Write Read FetchAdd CompareSwap Bind Invalidate Receive ReceiveWrite WITH_IMM WITH_INV \
        LocalLength LocalProtection Flushed WindowBind RemoteInvalidRequest RemoteAccess Invalid Full Busy",
    );
}

#[test]
fn iwarp_on_one_host_agrees_with_the_model() {
    explore_iwarp([1, 1], &[]);
}

#[test]
fn iwarp_between_two_hosts_agrees_with_the_model() {
    if hosts::is_isolated("iwarp_between_two_hosts_agrees_with_the_model") {
        let (hosts, gid_indexes) = hosts::join_two();
        explore_iwarp(gid_indexes, Vec::from(hosts).leak());
    }
}
