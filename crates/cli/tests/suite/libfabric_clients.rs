//! Debian's libfabric programs and Open MPI, on our provider and on libfabric's own for verbs.

use crate::harness::{Fabric, Process, require};

const OVER_OFI: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include softfabric --mca btl self";
/// When `ofi_rxm` sees its peer leave, it destroys the queue pair before it polls once more, and so loses the last message
/// if it was descheduled at that point. It does on a card too. This keeps it from looking while the run lasts.
const RARE_CM_POLLS: &str = "FI_OFI_RXM_CM_PROGRESS_INTERVAL=1000000";

/// Runs each line of options with data checks, and holds the client's table to the sizes and the count asked for.
fn ping_pong(fabric: &Fabric, lines: &[&str]) {
    require("fi_pingpong", "libfabric-bin");
    for (options, (size, shown)) in
        lines.iter().flat_map(|line| [("8", "8"), ("1048576", "1m")].map(|size| (line, size)))
    {
        let sides = fabric.server_and_client_by(
            ["-B", "-P"],
            &format!("env {RARE_CM_POLLS} fi_pingpong -c -I 10 -S {size} {options}"),
        );
        let row: Vec<_> = sides[1].stdout.lines().last().unwrap().split_whitespace().take(3).collect();
        assert_eq!(row, [shown, "10", "=10"], "{options}: {sides:?}");
    }
}

const OURS: [&str; 3] = ["-p softfabric -e rdm", "-p softfabric -e msg", "-p softfabric -e rdm -m tagged"];
const VERBS: [&str; 2] = ["-p verbs -e msg", "-p verbs;ofi_rxm -e rdm"];

#[test]
fn fi_pingpong_runs_on_one_host() {
    ping_pong(&Fabric::new(), &OURS);
}

#[test]
fn fi_pingpong_runs_between_hosts() {
    ping_pong(&Fabric::on_two_hosts(), &OURS);
}

#[test]
fn fi_pingpong_runs_on_iwarp() {
    ping_pong(&Fabric::on_two_hosts().with_link("iwarp"), &OURS[..2]);
}

#[test]
fn fi_pingpong_runs_on_infiniband() {
    ping_pong(&Fabric::new().with_link("ib"), &OURS[..1]);
}

#[test]
fn the_verbs_provider_runs_on_one_host() {
    ping_pong(&Fabric::new(), &VERBS);
}

#[test]
fn the_verbs_provider_runs_between_hosts() {
    ping_pong(&Fabric::on_two_hosts(), &VERBS);
}

#[test]
fn fi_info_lists_every_kind_of_endpoint_and_nothing_layered_on_them() {
    require("fi_info", "libfabric-bin");
    let listing = Fabric::new().start(&["fi_info", "-p", "softfabric"]).succeed();
    let values = |key| listing.stdout.lines().filter_map(|line| line.trim().strip_prefix(key)).collect::<Vec<_>>();
    assert_eq!(
        (values("provider: "), values("type: ")),
        (vec!["softfabric"; 3], vec!["FI_EP_RDM", "FI_EP_MSG", "FI_EP_DGRAM"])
    );
    assert_eq!(listing.stderr, "");
}

#[test]
fn a_trace_names_the_hint_that_the_provider_declines() {
    let (fabric, words) = (Fabric::new(), ["fi_info", "-p", "softfabric", "-c", "FI_COLLECTIVE"]);
    let [plain, traced] =
        [&[][..], &["--trace"]].map(|flags| Process::start(&mut fabric.command(flags, &words)).finish().stderr);
    assert!(traced.contains("cannot meet the hint caps 0x40\n") && !plain.contains("hint"), "{traced}\n{plain}");
}

#[test]
fn the_users_own_provider_path_stays_in_front() {
    let fabric = Fabric::new();
    let ours = fabric.start(&["printenv", "LD_LIBRARY_PATH"]).succeed().stdout;
    for theirs in ["/opt/a:/opt/b", "@/opt/a"] {
        let mut nested = fabric.command(&[], &["./softfabric", "run", "--", "printenv", "FI_PROVIDER_PATH"]);
        assert_eq!(Process::start(nested.env("FI_PROVIDER_PATH", theirs)).succeed().stdout, format!("{theirs}:{ours}"));
    }
}

#[test]
fn open_mpi_is_right_on_one_host() {
    assert_eq!(Fabric::new().run_mpi(OVER_OFI).stderr, "");
}

#[test]
fn open_mpi_is_right_on_two_hosts() {
    Fabric::new().run_mpi_in_cluster(2, "--mtu 1024", &format!("-n 4 {OVER_OFI} {{}}"));
}

#[test]
fn open_mpi_is_right_in_steady_traffic() {
    assert_eq!(Fabric::new().run_steady_mpi(OVER_OFI).stderr, "");
}

#[test]
fn open_mpi_is_right_in_steady_traffic_over_the_verbs_provider() {
    let options = OVER_OFI.replace("softfabric", "verbs;ofi_rxm");
    // Under a stream of large messages, `ofi_rxm` 1.17 posts more receives than its queue holds, and copes with the
    // refusal. The line that explains the refusal would fail the test.
    Fabric::new().run_steady_mpi(&format!("{options} -x {RARE_CM_POLLS} -x SOFTFABRIC_QUIET=1"));
}
