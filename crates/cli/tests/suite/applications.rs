//! UCX and Open MPI over it, unmodified, and the Rust API as a peer of C programs.

use crate::harness::{Fabric, Link, Process, Side, eventually, require};

const LAYOUTS: [&[Side]; 2] = [&[Side::Server], &Side::BOTH];
const OVER_UCX: &str =
    "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self -x UCX_TLS=rc_v,ud_v,self";

fn fabric_on(sides: &[Side]) -> Fabric {
    if sides.len() == 1 { Fabric::new() } else { Fabric::on_two_hosts() }
}

/// Runs `work`, and returns how many messages each host's programs sent, and how many of those went over the wire.
fn counted(fabric: &Fabric, sides: &[Side], work: impl FnOnce()) -> Vec<[u64; 2]> {
    require("ibv_asyncwatch", "ibverbs-utils");
    let status = |side| -> serde_json::Value {
        let output = Process::start(fabric.plain_on(side, fabric.binary()).args(["status", "--json"])).succeed().stdout;
        serde_json::from_str(&output).unwrap()
    };
    let has_only_its_keeper = |&side: &Side| status(side)["processes"].as_array().is_some_and(|all| all.len() == 1);
    // The totals last as long as the agent.
    let _keepers: Vec<_> = sides.iter().map(|&side| fabric.start_on(side, &[], &["ibv_asyncwatch"])).collect();
    assert!(eventually(|| sides.iter().all(has_only_its_keeper)));
    work();
    assert!(eventually(|| sides.iter().all(has_only_its_keeper)));
    let totals = sides.iter().map(|&side| status(side)["totals"].clone());
    totals.map(|totals| ["messages", "wire_messages"].map(|name| totals[name].as_u64().unwrap())).collect()
}

fn ucx_perftest(fabric: Fabric, transports: &'static str, tests: &[&str], sides: &[Side]) {
    const ITERATIONS: u64 = 200;
    require("ucx_perftest", "ucx-utils");
    let fabric = fabric.with_variable("UCX_TLS", transports);
    for test in tests {
        let counts = counted(&fabric, sides, || {
            let [server, client] = fabric.server_and_client(&format!("ucx_perftest -w 10 -n {ITERATIONS} -t {test}"));
            assert!(client.stdout.contains(&format!("Final: {ITERATIONS:>21}")), "{test}: {client:?}");
            assert!(
                ![server, client].iter().any(|side| side.stdout.contains("ERROR") || side.stderr.contains("panic"))
            );
        });
        let [messages, on_the_wire] = counts[sides.len() - 1];
        assert!(messages >= ITERATIONS && (on_the_wire >= ITERATIONS) == (sides.len() == 2), "{test}: {counts:?}");
    }
}

const TESTS: [&str; 7] = [
    "tag_lat -s 8",
    "tag_bw -s 8",
    "tag_bw -s 600000",
    "ucp_put_bw -s 5000",
    "ucp_get -s 5000",
    "ucp_fadd -s 8",
    "ucp_am_bw -s 99",
];

#[test]
fn ucx_runs_on_one_host() {
    ucx_perftest(Fabric::new(), "rc_v,ud_v", &TESTS, &[Side::Server]);
}

#[test]
fn ucx_runs_between_hosts() {
    ucx_perftest(Fabric::on_two_hosts(), "rc_v,ud_v", &TESTS, &Side::BOTH);
}

#[test]
fn ucx_runs_on_datagrams_alone_and_on_infiniband() {
    ucx_perftest(Fabric::on_two_hosts(), "ud_v", &["tag_bw -s 5000"], &Side::BOTH);
    ucx_perftest(Fabric::new().with_link("ib"), "rc_v,ud_v", &["tag_bw -s 5000"], &[Side::Server]);
}

/// Makes `count` reads and writes with `options`, and has UCX check each one's data.
fn io_demo(sides: &[Side], count: u32, options: &[&str]) {
    require("io_demo", "ucx-utils");
    let fabric =
        fabric_on(sides).with_variable("UCX_TLS", "rc_v,ud_v").with_variable("UCX_SOCKADDR_TLS_PRIORITY", "rdmacm");
    let common = [&["io_demo", "-p", "1337", "-q"], options].concat();
    let server = fabric.start(&common);
    assert!(eventually(|| fabric.status().to_string().contains(":1337") || server.has_ended()), "{server}");
    let iterations = count.to_string();
    let words = [&common[..], &["-i", &iterations, "-o", "read,write", fabric.server_address()]].concat();
    let client = fabric.start_on(sides[sides.len() - 1], &[], &words).succeed_quietly();
    server.assert_quiet();
    // It reports once a second.
    let reports = client.stdout.lines().filter_map(|line| line.split_once(" total:")?.1.split_once(" | read"));
    let done: u32 = reports.map(|(count, _)| count.parse::<u32>().unwrap()).sum();
    assert!(done == count && client.stdout.contains("status 'OK'"), "{client:?}");
    assert!(fabric.status()["totals"]["messages"].as_u64().unwrap() >= count.into());
}

#[test]
fn ucx_connects_through_rdmacm_and_checks_every_byte() {
    for sides in LAYOUTS {
        io_demo(sides, 200, &["-d", "512:70000"]);
    }
}

#[test]
fn ucx_checks_every_byte_of_steady_ping_pongs_and_streams() {
    for window in ["1", "16"] {
        for (sizes, count) in [("8:256", 5000), ("256:70000", 2000), ("70000:1048576", 200)] {
            io_demo(&[Side::Server], count, &["-d", sizes, "-w", window]);
        }
    }
}

#[test]
fn open_mpi_is_right_over_ucx_on_one_host_and_on_two() {
    let fabric = Fabric::new();
    let counts = counted(&fabric, &[Side::Server], || drop(fabric.run_mpi(OVER_UCX)));
    assert!(counts[0][0] >= 100 && counts[0][1] == 0, "{counts:?}");
    fabric.run_mpi_in_cluster(2, "--mtu 1024", "-n 4 --mca pml ucx {}");
}

#[test]
fn open_mpi_is_right_in_steady_traffic_over_ucx() {
    let fabric = Fabric::new();
    let counts = counted(&fabric, &[Side::Server], || drop(fabric.run_steady_mpi(OVER_UCX)));
    assert!(counts[0][0] >= 20_000, "{counts:?}");
}

/// It loads each transport that it has, and on InfiniBand one of them opens the device from a constructor.
#[test]
fn open_mpi_is_right_with_no_options_on_every_link() {
    Link::ALL.into_iter().for_each(|link| drop(link.fabric().run_mpi("")));
}

#[test]
fn a_rust_server_answers_a_c_client() {
    use softfabric::{Options, Setup};
    require("rdma_client", "rdmacm-utils");
    let (fabric, options) = (Fabric::new(), Options::new().private().timeout(std::time::Duration::from_secs(60)));
    let device = options.open().unwrap();
    let listener = device.listen(([127, 0, 0, 1], 7471)).unwrap();
    // Of this user, as a fabric belongs to one.
    let mut command = std::process::Command::new(fabric.binary());
    command.args(["run", "--local-only", "--fabric", &device.fabric(), "--", "rdma_client", "-s", "127.0.0.1"]);
    let client = Process::start(&mut command);

    let setup = Setup::new().receive(device.buffer(99).unwrap());
    let mut connection = listener.next_request().unwrap().accept(setup).unwrap();
    let message = connection.next_message().unwrap();
    assert_eq!(message.len(), 16);
    connection.send(message).unwrap().wait().unwrap();
    // The client disconnects and waits for the answer, while this side makes no call.
    let client = client.succeed();
    assert!(client.stdout.contains("end 0") && client.stderr.is_empty(), "{client:?}");
}
