//! `softfabric cluster` and `softfabric on`.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;

use crate::harness::{Fabric, Process, compile, eventually, require};

pub fn script(fabric: &Fabric, flags: &str, script: &str) -> Process {
    Process::start(&mut fabric.cluster(flags, &["sh", "-c", script]))
}

/// A shell's line that runs `rping` from here to host2 at this address.
fn rping(address: &str) -> String {
    require("rping", "rdmacm-utils");
    format!(
        "ssh host2 rping -s -S 3000 >/dev/null 2>&1 & until softfabric status | grep -q :7174; do sleep 0.02; done
         rping -c -V -C 10 -S 3000 -a {address} 2>/dev/null; wait $!"
    )
}

#[test]
fn each_host_has_its_own_name_addresses_and_guids_and_the_user_stays_the_same() {
    let fabric = Fabric::new();
    let user = Process::start(fabric.plain("id").arg("-u")).succeed().stdout;
    let line = "echo $(hostname) $(cat /etc/hostname) $SOFTFABRIC_HOST $SOFTFABRIC_HOST_INDEX $SOFTFABRIC_HOSTS $(id -u) $(hostname -i) \
        $(ls /sys/class/net) $(ibv_devinfo | grep -c 'active_mtu.*4096'); ibv_devinfo | grep node_guid >&2; touch /dev/shm/$SOFTFABRIC_HOST $SOFTFABRIC_HOST; ls /dev/shm | grep host";
    for link in ["roce", "ib", "iwarp"] {
        let shown = script(&fabric, &format!("-n 3 --each --devices 2 --link {link}"), line).succeed();
        let of_host = |n| {
            let facts = format!(
                "host{n}: host{n} host{n} host{n} {} host1,host2,host3 {} 10.77.0.{n} eth0 eth1 lo 2",
                n - 1,
                user.trim()
            );
            [facts, format!("host{n}: host{n}")]
        };
        assert_eq!(BTreeSet::from_iter(shown.stdout.lines().map(String::from)), (1..=3).flat_map(of_host).collect());
        assert_eq!(
            BTreeSet::from_iter(shown.stderr.lines().map(|line| line.split_whitespace().last())).len(),
            6,
            "{shown:?}"
        );
        assert!(fabric.home().join("host3").exists());
    }
}

#[test]
fn traffic_takes_the_rail_of_its_address_and_shows_in_the_matrix() {
    for link in ["roce", "ib", "iwarp"] {
        let counters = "cat /sys/class/infiniband/soft[01]/ports/1/hw_counters/messages";
        let line =
            format!("{}; {counters} >counts; softfabric status >text; softfabric status --json", rping("host2-eth1"));
        let fabric = Fabric::new();
        let status = script(&fabric, &format!("-n 3 --devices 2 --link {link}"), &line).succeed_quietly().stdout;
        let (status, read): (serde_json::Value, _) =
            (serde_json::from_str(&status).unwrap(), |name| fs::read_to_string(fabric.home().join(name)).unwrap());
        // In each round host2 reads 3,000 B and writes them back, and each side sends 16 B twice.
        let sent = [0, 1, 2].map(|from| status["hosts"][from]["bytes_sent"].to_string());
        assert_eq!(sent, ["[0,30320,0]", "[30320,0,0]", "[0,0,0]"], "{link}");
        assert_eq!(read("counts"), "0\n20\n", "{link}");
        assert!(read("text").lines().any(|line| line.split_whitespace().eq([
            "host2",
            "10.77.0.2",
            "30.3",
            "kB",
            "-",
            "-"
        ])));
    }
}

#[test]
fn the_hosts_of_a_subnet_see_each_other_and_have_their_own_ports() {
    require("ibnetdiscover", "infiniband-diags");
    let line = "rping -s >/dev/null & ssh host2 rping -s -C 1 >/dev/null 2>&1 &
        until [ $(softfabric status | grep -c :7174) = 2 ]; do sleep 0.02; done
        ssh host2 rping -c -C 1 -a 127.0.0.1 2>/dev/null; wait $!; /usr/sbin/ibnetdiscover -l | grep -c '^Ca.*host[1-4] soft0'";
    assert_eq!(script(&Fabric::new(), "-n 4 --link ib", line).succeed_quietly().stdout, "4\n");
}

#[test]
fn open_mpi_needs_no_options_on_any_link() {
    for link in ["roce", "ib", "iwarp"] {
        let run = Fabric::new().run_mpi_in_cluster(4, &format!("--link {link}"), "{}");
        // Open MPI warns when its `ssh` has started before it could call `setpgid` on it, which is a race of its own.
        assert!(run.stderr.lines().all(|line| line.contains("Warning: setpgid")), "{run:?}");
    }
}

#[test]
fn the_users_own_variables_stay() {
    let fabric = Fabric::new().with_variable("OMPI_MCA_pml", "ob1").with_variable("FI_PROVIDER", "tcp");
    let line = "ssh host2 'echo $OMPI_MCA_pml $FI_PROVIDER $OMPI_MCA_mtl_ofi_provider_include $HYDRA_LAUNCHER'";
    assert_eq!(script(&fabric, "", line).succeed().stdout, "ob1 tcp ssh\n");
}

#[test]
fn another_terminal_reaches_a_host_and_sees_the_cluster() {
    let fabric = Fabric::new();
    let cluster = script(&fabric, "", "echo up; exec sleep infinity");
    assert!(eventually(|| cluster.stdout() == "up\n"), "{cluster}");
    let on = |line: &str| Process::start(fabric.plain("sh").env("OWN", "a b").args(["-c", line]));
    let shown = on(
        "mkdir sub; cd sub; echo in | ../softfabric on host2 -- sh -c 'cat; hostname; echo $OWN ${PWD##*/}; exit 3'",
    )
    .finish();
    assert_eq!((shown.stdout.as_str(), shown.status.code()), ("in\nhost2\na b sub\n", Some(3)));
    assert_eq!(
        fabric.tool(&["on", "host2", "sh", "-c", "kill -USR1 $$"]).finish().status.signal(),
        Some(libc::SIGUSR1)
    );
    assert_eq!(fabric.tool(&["on", "host2", "absent"]).finish().status.code(), Some(127));
    assert!(fabric.tool(&["on", "host3", "true"]).finish().stderr.contains("there is no host3"));
    assert!(!fabric.tool(&["on", "host2", "ip", "link", "set", "lo", "down"]).finish().status.success());
    fabric.tool(&["on", "--admin", "host2", "ip", "link", "set", "eth0", "mtu", "5000"]).succeed();

    let watcher = fabric.tool(&["on", "host2", "ibv_asyncwatch"]);
    assert!(eventually(|| fabric.status()["processes"][0]["host"] == "host2"), "{watcher}");
    assert!(fabric.tool(&["fault", "port-down"]).succeed().stdout.contains("host2: pid "));
    assert!(eventually(|| watcher.stdout().contains("IBV_EVENT_PORT_ERR")), "{watcher}");
    drop(watcher);
    assert!(eventually(|| fabric.status()["processes"][0].is_null()));

    let second = script(&fabric, "", "softfabric on host2 -- hostname; exec sleep infinity");
    assert!(eventually(|| second.stdout() == "host2\n"), "{second}");
    assert!(fabric.tool(&["on", "host1", "true"]).finish().stderr.contains("several clusters"));
}

#[test]
fn the_status_is_the_programs_or_with_each_the_first_failures() {
    let fabric = Fabric::new();
    assert_eq!(script(&fabric, "", "exit 7").finish().status.code(), Some(7));
    assert_eq!(script(&fabric, "", "kill -TERM $$").finish().status.signal(), Some(libc::SIGTERM));
    let line = "[ $SOFTFABRIC_HOST != host2 ] || { printf part; echo $$ >first; exit 3; }
        until [ -s first ] && ! kill -0 $(cat first) 2>/dev/null; do sleep 0.02; done; exit 5";
    let each = script(&fabric, "-n 3 --each", line).finish();
    assert_eq!((each.status.code(), each.stdout.as_str()), (Some(3), "host2: part\n"));
    assert!(each.stderr.contains("host2 was the first to fail"), "{each:?}");
}

#[test]
fn without_a_program_it_is_a_shell() {
    let fabric = Fabric::new();
    let shell = Process::start(
        fabric.plain("sh").args(["-c", "echo 'ssh -n -o BatchMode=yes me@10.77.0.2 hostname' | ./softfabric cluster"]),
    );
    assert_eq!(shell.succeed().stdout, "host2\n");
}

#[test]
fn one_capture_holds_each_packet_once() {
    require("tshark", "tshark");
    for (link, filter) in [
        ("roce", "infiniband.bth.opcode == 12"),
        ("ib", "infiniband.bth.opcode == 12"),
        ("iwarp", "iwarp_rdma.rdmardsz == 3000"),
    ] {
        let fabric = Fabric::new();
        script(&fabric, &format!("--link {link} --capture all.pcapng"), &rping("host2")).succeed_quietly();
        let distinct_and_all = |filter| {
            let mut tshark = fabric.plain("tshark");
            let listed = Process::start(tshark.args([
                "-r",
                "all.pcapng",
                "-Y",
                filter,
                "-T",
                "fields",
                "-e",
                "infiniband.bth.psn",
                "-e",
                "tcp.seq",
            ]));
            let listed = listed.succeed().stdout;
            (BTreeSet::from_iter(listed.lines()).len(), listed.lines().count())
        };
        // A read may be asked for again on a loaded machine, but not every one.
        assert!(matches!(distinct_and_all(filter), (10, 10..20)), "{link}: {:?}", distinct_and_all(filter));
        assert_eq!(distinct_and_all("infiniband.cm.req || iwarp_mpa.req").1, 1, "{link}");
    }
}

#[test]
fn check_gathers_the_findings_of_all_hosts() {
    let fabric = Fabric::new();
    let program = fabric.install(&compile("checks"));
    let line = format!("{program} a_domain_is_never_freed >/dev/null");
    let checked = script(&fabric, "--each --check-report found.json", &line).finish();
    let report: serde_json::Value =
        serde_json::from_slice(&fs::read(fabric.home().join("found.json")).unwrap()).unwrap();
    let pids =
        BTreeSet::from_iter(report["findings"].as_array().unwrap().iter().map(|finding| finding["pid"].as_u64()));
    assert_eq!((checked.status.code(), pids.len()), (Some(66), 2), "{checked:?}");
}

#[test]
fn a_go_program_finds_its_hosts_device_in_sys() {
    require("prometheus-node-exporter", "prometheus-node-exporter");
    let metric = "node_infiniband_port_data_received_bytes_total{device=\"soft0\",port=\"1\"} [1-9]";
    let line = format!(
        "ssh host2 prometheus-node-exporter --collector.disable-defaults --collector.infiniband 2>/dev/null &
         ({}) >/dev/null
         until bash -c 'exec 3<>/dev/tcp/host2/9100; printf \"GET /metrics HTTP/1.0\\r\\n\\r\\n\" >&3; cat <&3' 2>/dev/null | grep -q '{metric}'; do sleep 0.1; done
         env -u LD_PRELOAD readlink /sys/class/infiniband/soft0; test -e /sys/devices/system/cpu/online -a -e /sys/fs/cgroup",
        rping("host2")
    );
    assert_eq!(script(&Fabric::new(), "", &line).succeed().stdout, "../../devices/softfabric/infiniband/soft0\n");
}

#[test]
fn what_cannot_be_made_is_refused_with_the_reason() {
    let fabric = Fabric::new();
    for (flags, complaint) in [
        ("-n 129", "1..=128"),
        ("-n 128 --devices 3", "above the limit of 256"),
        ("--local-only", "takes no --local-only"),
        ("--device link=ib --device link=roce", "all be on InfiniBand"),
        ("--device interface=wlan0", "named eth0 and up"),
        ("--fault=crash@1s", "needs a host"),
    ] {
        let refused = script(&fabric, flags, "true").finish();
        assert!(!refused.status.success() && refused.stderr.contains(complaint), "{refused:?}");
    }
    let forbid = "echo 0 >/proc/sys/user/max_user_namespaces; setpriv --bounding-set -all ./softfabric";
    for words in ["cluster true 2>&1", "doctor"] {
        let said = Process::start(fabric.plain("unshare").args(["-Ur", "sh", "-c", &format!("{forbid} {words}")]))
            .finish()
            .stdout;
        let lines = ["apparmor_restrict_unprivileged_userns=0", "GitHub", "--security-opt seccomp=unconfined"];
        assert!(lines.iter().all(|line| said.contains(line)), "{said}");
    }
}
