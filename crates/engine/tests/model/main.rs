//! Drives seeded random sequences of calls through the engine and through a reference model, and compares what each
//! call returns, every completion and its order, every state and every byte.
//!
//! `MODEL_SEED=N` replays one sequence; `MODEL_SEEDS=N` runs the first N.

mod calls;
mod generate;
mod reference;
mod subject;

use std::collections::BTreeSet;
use std::env;

use softfabric_engine::{Launch, Settings, Transport};

use generate::Generator;
use subject::Subject;

const CALLS: usize = 150;

/// What carries the requests between the two sides.
pub struct Link {
    pub settings: [Settings; 2],
    pub gid_index: u8,
    pub transports: &'static [Transport],
    /// The `timeout` attribute: long enough for any answer, and short because unanswered requests wait it out.
    pub ack_timeout: u8,
}

fn number_in(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().expect(variable))
}

/// Returns the kinds of completion and of refusal that came up.
fn explore(link: &Link, seeds: u64) -> BTreeSet<String> {
    // SAFETY: every reader of the environment in this program goes through `std::env`, which locks it.
    unsafe { env::set_var("SOFTFABRIC_QUIET", "1") };
    let seeds = number_in("MODEL_SEED").map_or(0..number_in("MODEL_SEEDS").unwrap_or(seeds), |seed| seed..seed + 1);
    let mut seen = BTreeSet::new();
    for seed in seeds {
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
    let seen = explore(&Link { settings: [settings.clone(), settings], gid_index: 1, transports, ack_timeout: 1 }, 300);

    let expected = "Send Write Read FetchAdd CompareSwap Bind Invalidate Receive ReceiveWrite WITH_IMM WITH_INV GRH \
        LocalLength LocalProtection Flushed WindowBind RemoteInvalidRequest RemoteAccess RemoteOperation RetryExceeded \
        RnrRetryExceeded Invalid Full Busy";
    let missing: Vec<_> = expected.split(' ').filter(|kind| !seen.contains(*kind)).collect();
    assert!(missing.is_empty() || number_in("MODEL_SEED").is_some(), "no sequence reached {missing:?}");
}

/// Runs the calling test again in a network namespace of its own. Returns true in that second run.
fn is_isolated(test: &str) -> bool {
    if env::var_os("MODEL_ISOLATED").is_some() {
        return true;
    }
    let mut again = std::process::Command::new("unshare");
    again.args(["--map-root-user", "--net", "sh", "-ec", r#"PATH=$PATH:/usr/sbin; ip link set lo up; exec "$0" --exact "$1""#]);
    let run = again.arg(env::current_exe().unwrap()).arg(test).env("MODEL_ISOLATED", "1").output().expect("apt install util-linux");
    let (stdout, stderr) = (String::from_utf8_lossy(&run.stdout), String::from_utf8_lossy(&run.stderr));
    assert!(stdout.contains(" 1 passed"), "this test needs iproute2 and user namespaces:\n{stdout}{stderr}");
    false
}

#[test]
fn the_roce_link_agrees_with_the_model() {
    if is_isolated("the_roce_link_agrees_with_the_model") {
        let settings = Settings { launch: Launch::Thread, local_only: false, always_wire: true, ..Settings::from_environment().unwrap() };
        let transports = &[Transport::Rc, Transport::Uc, Transport::Ud];
        // An unanswered request waits out the ACK timeout's floor, so fewer runs fit.
        explore(&Link { settings: [settings.clone(), settings], gid_index: 1, transports, ack_timeout: 1 }, 60);
    }
}
