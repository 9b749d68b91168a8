//! `run --fault` and `softfabric fault`.

use crate::c_programs::check_case;
use crate::harness::{Fabric, Link, eventually};

macro_rules! cases {
    ($($name:ident: $case:ident $($spec:literal)?;)+) => {$(
        #[test]
        fn $name() {
            for link in Link::WITHOUT_CM {
                println!("on {link:?}");
                let flags = ["--seed=1" $(, "--fault", $spec)?];
                check_case(&link.fabric().start_case(&flags, "faults", stringify!($case)).succeed());
            }
        }
    )+};
}

cases! {
    a_call_fails: the_nth_call_fails_with_its_errno "ibv_reg_mr@3=ENOMEM,ibv_post_send@2+=EBUSY";
    a_request_fails: the_nth_request_ends_with_its_status "request@3=REM_ACCESS_ERR";
    requests_are_delayed: five_writes_of_50_kb_take_at_least_100_ms "delay=100ms";
    bandwidth_is_capped: five_writes_of_50_kb_take_at_least_100_ms "bandwidth=20Mbit/s";
    every_packet_is_lost: losing_every_packet_exceeds_the_retries "loss=100%";
    some_packets_go_astray: a_reliable_connection_hides_a_bad_network "loss=5%,duplicate=10%,reorder=10%";
    the_port_goes_down_and_up: nothing_gets_through_a_port_that_is_down;
    one_process_loses_its_port: a_patient_request_outlasts_its_peers_outage;
    a_queue_pair_fails: a_queue_pair_is_made_to_fail;
    the_device_fails: a_device_that_has_failed_works_when_opened_again;
}

fn arrivals(fabric: &Fabric, case: &str, flags: &[&str]) -> (Vec<u32>, String) {
    let run = fabric.start_case(flags, "faults", case).succeed();
    (run.stdout.split_whitespace().map(|number| number.parse().unwrap()).collect(), run.stderr)
}

#[test]
fn datagrams_are_lost_doubled_and_reordered() {
    for link in Link::WITHOUT_CM {
        let fabric = link.fabric();
        let under = |spec| arrivals(&fabric, "datagrams_count_to_100", &["--seed=1", "--fault", spec]).0;
        let (thinned, doubled, mut shuffled) = (under("loss=30%"), under("duplicate=100%"), under("reorder=20%"));
        assert!((50..90).contains(&thinned.len()) && thinned.is_sorted_by(|a, b| a < b), "{link:?}: {thinned:?}");
        assert_eq!(doubled, (0..200).map(|count| count / 2).collect::<Vec<_>>(), "{link:?}");
        assert!(!shuffled.is_sorted(), "{link:?}");
        shuffled.sort_unstable();
        assert_eq!(shuffled[..99], (0..99).collect::<Vec<_>>(), "{link:?}");
    }
}

#[test]
fn packets_of_a_roce_connection_are_doubled_and_reordered() {
    let fabric = Link::Roce.fabric();
    let under = |spec| {
        arrivals(
            &fabric,
            "an_unreliable_connection_counts_to_100",
            &["--seed=1", "--capture=uc.pcapng", "--fault", spec],
        );
        let numbers = crate::capture::fields(&fabric.home().join("uc.pcapng"), "infiniband.bth.psn");
        // The rig's first PSN.
        numbers.iter().take(100).map(|psn| (psn.parse::<u32>().unwrap() + 16) & 0xff_ffff).collect::<Vec<_>>()
    };
    assert_eq!(under("duplicate=100%"), (0..100).map(|count| count / 2).collect::<Vec<_>>());
    assert_eq!(under("reorder=100%"), (0..100).map(|count| count ^ 1).collect::<Vec<_>>());
}

#[test]
fn the_same_seed_gives_the_same_decisions() {
    let cases = [
        ("datagrams_count_to_100", "loss=20%,duplicate=20%,reorder=20%"),
        ("an_unreliable_connection_counts_to_100", "loss=30%"),
    ];
    for link in [Link::OneHost, Link::Roce] {
        let fabric = link.fabric();
        for (case, spec) in cases {
            let (first, stderr) = arrivals(&fabric, case, &["--fault", spec]);
            let seed: u64 =
                stderr.split("--seed ").nth(1).and_then(|rest| rest.lines().next()?.parse().ok()).expect(&stderr);
            let with = |seed: u64| arrivals(&fabric, case, &["--fault", spec, "--seed", &seed.to_string()]).0;
            assert_eq!(with(seed), first, "{link:?} {case}");
            assert_ne!(with(seed + 1), first, "{link:?} {case}");
        }
    }
}

#[test]
fn a_connect_is_rejected_on_either_side_of_every_link() {
    for link in Link::ALL {
        let fabric = link.fabric();
        let server = fabric.rping_server(&["--fault", "connect@1=NO_RESOURCES"]);
        for (flags, reason) in [(&["--fault", "connect=10"][..], "10"), (&[], "3")] {
            let (client, status) =
                (fabric.rping_client(flags, Some("1")).finish(), if link == Link::Iwarp { "-111" } else { reason });
            assert!(
                client.stderr.contains(&format!("RDMA_CM_EVENT_REJECTED, error {status}\n")),
                "{link:?}: {client:?}"
            );
        }
        fabric.rping_client(&[], Some("1")).succeed();
        server.succeed();
    }
}

#[test]
fn iwarp_requests_are_slowed_and_failed() {
    let fabric = Link::Iwarp.fabric();
    for spec in ["delay=20ms", "bandwidth=150kB/s,loss=10%"] {
        let server = fabric.rping_server(&["--seed=1", "--fault", spec]);
        let began = std::time::Instant::now();
        fabric.rping_client(&[], Some("5")).succeed();
        assert!(began.elapsed().as_millis() >= 200, "{spec}");
        server.succeed();
    }
    let _server = fabric.rping_server(&[]);
    let client = fabric.rping_client(&["--fault", "request@3=GENERAL_ERR"], None);
    assert!(eventually(|| client.to_string().contains("cq completion failed status 21")), "{client}");
}

#[test]
fn a_running_rping_hears_of_each_fault() {
    let faults = [(Link::Iwarp, "port-down", "Network is down"), (Link::OneHost, "device-fatal", "device removal")];
    for (link, fault, effect) in faults {
        let fabric = link.fabric();
        let (_server, client) = (fabric.rping_server(&[]), fabric.rping_client(&["--fault", "delay=5ms"], None));
        assert!(eventually(|| fabric.status()["totals"]["messages"].as_u64() > Some(6)), "{client}");
        fabric.tool(&["fault", fault, "--pid", &client.id().to_string()]).succeed();
        assert!(eventually(|| client.to_string().contains(effect)), "{client}");
    }
}

#[test]
fn an_iwarp_queue_pair_that_is_made_to_fail_disconnects_its_peer() {
    let fabric = Link::Iwarp.fabric();
    let (server, client) = (fabric.rping_server(&[]), fabric.rping_client(&["--fault", "delay=5ms"], None));
    assert!(eventually(|| fabric.status()["totals"]["messages"].as_u64() > Some(6)), "{client}");
    let qpn = crate::status::entry_of(&fabric.status(), client.id())["queue_pairs"][0]["qpn"].to_string();
    fabric.tool(&["fault", "qp-error", &qpn]).succeed();
    assert!(eventually(|| server.to_string().contains("DISCONNECT EVENT")), "{server}");
}

#[test]
fn a_mistyped_spec_is_refused_with_its_place_and_the_forms() {
    let fabric = Fabric::new();
    let flag = fabric.tool(&["run", "--fault", "loss=1%,dealy=5ms", "--", "true"]).finish();
    let variable = fabric.start(&["env", "SOFTFABRIC_FAULT=loss=1%,dealy=5ms", "ibv_devinfo"]).finish();
    for run in [flag, variable] {
        let facts = ["column 9", "  loss=1%,dealy=5ms\n          ^^^^^\n", "delay=5ms"];
        assert!(!run.status.success() && facts.iter().all(|fact| run.stderr.contains(fact)), "{run:?}");
    }
    let aimless = fabric.tool(&["fault", "qp-error", "0x4000"]).finish();
    assert!(aimless.status.code() == Some(1) && aimless.stderr.contains("has no QP 0x4000"), "{aimless:?}");
}
