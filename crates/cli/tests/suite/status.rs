//! `softfabric status`, `top` and `doctor`.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Fabric, Link, Process, Side, eventually, require};

fn signal(process: &Process, signal: Signal) {
    kill_process(Pid::from_raw(process.id() as i32).unwrap(), signal).unwrap();
}

pub fn entry_of(status: &Value, pid: u32) -> Value {
    status["processes"].as_array().unwrap().iter().find(|process| process["pid"] == pid).cloned().unwrap_or_default()
}

/// The initiator of an idle pair, with its QP number, its peer's, its rkey and its peer's pid.
fn idle_pair(fabric: &Fabric) -> (Process, [u32; 4]) {
    let pair = fabric.start_case(&["--quiet"], "faults", "a_pair_stands_still");
    assert!(eventually(|| pair.stdout().ends_with('\n') || pair.has_ended()), "{pair}");
    let numbers: Vec<u32> = pair.stdout().split_whitespace().map(|number| number.parse().unwrap()).collect();
    (pair, numbers.try_into().unwrap())
}

#[test]
fn an_empty_fabric_has_no_processes_and_gets_no_agent() {
    let fabric = Fabric::new();
    assert!(fabric.tool(&["status"]).succeed().stdout.starts_with("Nothing runs on fabric"));
    assert_eq!((&fabric.status()["processes"], &fabric.status()["totals"]["bytes"]), (&json!([]), &json!(0)));
    fabric.assert_nothing_stays_behind();
}

#[test]
fn totals_keep_what_ended_processes_did_on_every_link() {
    require("ibv_asyncwatch", "ibverbs-utils");
    for link in Link::ALL {
        let fabric = link.fabric();
        let keeper = fabric.start(&["ibv_asyncwatch"]);
        assert!(eventually(|| !entry_of(&fabric.status(), keeper.id()).is_null()), "{keeper}");
        fabric.rping(&[], &[]);
        assert!(eventually(|| fabric.status()["ended_processes"] == 2), "{}", fabric.status());
        let totals = &fabric.status()["totals"];
        let count = |name: &str| totals[name].as_u64().unwrap();
        // A side may disconnect before its last send of 16 B has been acknowledged.
        let unfinished = 5 * 6 - count("messages");
        assert!(unfinished <= u64::from(link == Link::Roce), "{link:?}: {totals}");
        assert_eq!(count("bytes"), 5 * (2 * 3000 + 4 * 16) - 16 * unfinished, "{link:?}");
        let share = u64::from(matches!(link, Link::Roce | Link::Iwarp));
        assert_eq!([count("wire_messages"), count("wire_bytes")], [count("messages") * share, count("bytes") * share]);
        assert_eq!(count("wire_bytes_received") >= count("bytes"), share == 1, "{link:?}: {totals}");
    }
}

#[test]
fn status_shows_what_a_process_holds_and_waits_for() {
    let fabric = Fabric::new();
    let (pair, [qpn, peer_qpn, rkey, peer_pid]) = idle_pair(&fabric);
    let process = entry_of(&fabric.status(), pair.id());
    let counters = process["counters"].clone();
    let counted = Vec::from_iter(
        ["messages", "bytes", "wire_messages", "wire_bytes", "wire_bytes_received", "errors"]
            .map(|name| &counters[name]),
    );
    assert_eq!(counted, [3, 24, 0, 0, 0, 0]);
    let expected = json!([{
        "qpn": qpn, "port": 1, "transport": "RC", "state": "RTS", "peer_qpn": peer_qpn, "peer_address": null,
        "peer_pid": peer_pid,
        "send_queue": {"used": 1, "size": 64}, "receive_queue": {"used": 1, "size": 64}, "receives_dropped": 0,
        "waiting": format!("QP {peer_qpn:#x} has no receive posted"), "last_error": null, "counters": counters,
    }]);
    assert_eq!(process["queue_pairs"], expected);
    assert_eq!((&process["regions"][0]["rkey"], &process["regions"][0]["length"]), (&json!(rkey), &json!(65536)));
    assert!(process["last_error"].as_str().unwrap().starts_with("ibv_reg_mr"), "{process}");
    assert_eq!(process["name"], "a\x1b[2Jb\u{9b}");

    let [text, json] = [&["status"][..], &["status", "--json"]].map(|words| fabric.tool(words).succeed().stdout);
    assert!(text.contains(&format!("QP {qpn:#x} RC RTS to {peer_qpn:#x} (pid {peer_pid}): send queue 1/64")), "{text}");
    assert!(!(text + &json).contains(|next: char| next.is_control() && next != '\n'));
}

#[test]
fn each_wait_is_explained_on_every_link() {
    for fabric in Link::WITHOUT_CM.map(Link::fabric) {
        let program = fabric.start_case(&["--quiet"], "orders", "three_queue_pairs_wait");
        let facts = ["has no receive posted", "RESET has dropped 2 receives", "is still in INIT", "posted in SQD"];
        let mut text = String::new();
        let is_explained = eventually(|| {
            text = fabric.tool(&["status"]).succeed().stdout;
            facts.iter().all(|fact| text.contains(fact))
        });
        assert!(is_explained, "{text}\n{program}");
    }
}

#[test]
fn a_stopped_process_is_shown_from_its_shared_memory_and_a_killed_one_still_counts() {
    let fabric = Fabric::new();
    let _keeper = fabric.rping_server(&[]);
    let (pair, [qpn, ..]) = idle_pair(&fabric);
    signal(&pair, Signal::STOP);
    assert!(eventually(|| entry_of(&fabric.status(), pair.id())["answers"] == false));
    let qp = &entry_of(&fabric.status(), pair.id())["queue_pairs"][0];
    assert_eq!([&qp["qpn"], &qp["state"], &qp["counters"]["bytes"]], [&json!(qpn), &json!("RTS"), &json!(24)]);
    let order = fabric.tool(&["fault", "qp-error", &qpn.to_string()]).succeed();
    assert!(order.stdout.contains("when it runs again"), "{order:?}");
    signal(&pair, Signal::CONT);
    assert!(eventually(|| entry_of(&fabric.status(), pair.id())["queue_pairs"][0]["state"] == "ERR"));
    drop(pair);
    assert!(eventually(|| fabric.status()["ended_processes"] == 2));
    assert_eq!(fabric.status()["totals"]["bytes"], 24);
}

#[test]
fn top_fits_80_by_24_shows_rates_and_gives_the_terminal_back() {
    require("tmux", "tmux");
    let fabric = Fabric::new();
    assert!(fabric.tool(&["top"]).finish().stderr.contains("needs a terminal"));
    let (_pair, [qpn, .., peer_pid]) = idle_pair(&fabric);
    let slow = ["--fault", "delay=2ms"];
    let _sides = (fabric.rping_server(&slow), fabric.rping_client(&slow, None));

    let tmux = |words: &[&str]| {
        let mut command = fabric.plain("tmux");
        Process::start(command.env("LANG", "C.UTF-8").env("SHELL", "/bin/sh").args(["-S", "tmux.socket"]).args(words))
    };
    // In the foreground, so that it ends with the test.
    let server = tmux(&["-D"]);
    assert!(eventually(|| fabric.home().join("tmux.socket").exists()), "{server}");
    let script = r#"before=$(stty -g); ./softfabric top --interval 0.1; echo "status $?"
        [ "$(stty -g)" = "$before" ] && echo restored; read line"#;
    assert!(eventually(|| tmux(&["-N", "new-session", "-d", "-x", "80", "-y", "24", script])
        .finish()
        .status
        .success()));
    let screen = || tmux(&["capture-pane", "-p"]).succeed().stdout;
    let is_busy = |row: &str| row.contains(" RC  RTS ") && row.contains(" kB ") && row.contains('█');
    let mut seen = String::new();
    let is_drawn = eventually(|| {
        seen = screen();
        seen.lines().any(is_busy) && seen.ends_with("q quits\n")
    });
    assert!(is_drawn && seen.lines().count() == 24, "{seen}");
    let row = format!(" {qpn:<#8x} RC  RTS   pid {peer_pid:<11}      1/64      1/64     0     0 B");
    for fact in [&row, "waiting: QP", "rping (", "on 127.0.0.1:7174", r"a\u{1b}[2Jb", "HISTORY"] {
        assert!(seen.contains(fact), "no {fact:?} in:\n{seen}");
    }
    tmux(&["resize-window", "-x", "20", "-y", "7"]).succeed();
    assert!(eventually(|| screen().contains("q quits, arrows")), "{}", screen());
    tmux(&["send-keys", "End", "q"]).succeed();
    assert!(eventually(|| screen().contains("status 0\nrestored")), "{}", screen());
}

#[test]
fn doctor_names_each_lack_with_its_fix() {
    let fabric = Fabric::on_two_hosts();
    let doctor = |words: &[&str]| fabric.tool(&[&["doctor"], words].concat()).succeed().stdout;
    let report = doctor(&[]);
    for fact in
        ["ok    cross-memory attach", "ok    UDP port 4791: free", "socket buffers", "MTU: 1024 on eth0", "mtu 9000"]
    {
        assert!(report.contains(fact), "no {fact:?} in:\n{report}");
    }
    fabric.hosts().administer(Side::Server, "ip link set eth0 mtu 9000");
    let _owner = fabric.rping_server(&["--wire"]);
    let report = doctor(&[]);
    assert!(
        report.contains("ok    UDP port 4791: held by fabric") && report.contains("ok    RoCE MTU: 4096"),
        "{report}"
    );
    assert!(doctor(&["--fabric", "other"]).contains("note  UDP port 4791: held by another fabric"));

    let limited = Process::start(fabric.plain("sh").args(["-c", "ulimit -v 50000; ./softfabric doctor"])).finish();
    assert!(limited.status.code() == Some(1) && limited.stdout.contains("fix: ulimit -v unlimited"), "{limited:?}");
}
