//! `softfabric doctor`: tries what the library needs of this machine, and names the fix for each lack.

use std::fs;
use std::process::{Command, Stdio};

use agent::PortError;
use engine::Port;
use engine::status::Observer;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Pid, Resource, getrlimit};
use sys::PeerMemory;
use wire::Mtu;

use crate::status::FabricOption;
use crate::status::display::bytes;

/// A socket buffer that holds a full window of a fast link.
const GOOD_BUFFER: usize = 4 << 20;
/// A process maps this much sparse memory for itself and for each peer.
/// For the tables of a process and of one peer, and the threads.
const LEAST_ADDRESS_SPACE: u64 = 384 << 20;
static PROBE: [u8; 8] = *b"a probe.";

enum Verdict {
    Good,
    /// Programs run, but slower or with less reach.
    Lack(String),
    /// Programs do not run.
    Bar(String),
}

struct Finding(String, Verdict);

fn setting(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().parse().ok()
}

/// Plays a peer for [`probe_peer`]: says where to look, and waits.
pub fn be_probed() {
    println!("{}", PROBE.as_ptr().addr());
    let _ = std::io::stdin().read_line(&mut String::new());
}

/// Reads a process that is no child of ours, since Yama lets any parent read its children.
fn probe_peer() -> std::io::Result<()> {
    let script = r#"exec 3<&0; "$0" probed <&3 & echo "pid $!""#;
    let mut shell = Command::new("/bin/sh");
    let mut shell = shell
        .args(["-c", script])
        .arg(std::env::current_exe()?)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (_keeps_it_waiting, output) = (shell.stdin.take(), shell.stdout.take().ok_or(Errno::IO)?);
    shell.wait()?;
    let lines: Vec<_> = std::io::BufRead::lines(std::io::BufReader::new(output)).take(2).collect::<Result<_, _>>()?;
    let pid = lines.iter().find_map(|line| Pid::from_raw(line.strip_prefix("pid ")?.parse().ok()?));
    let (pid, address) = pid.zip(lines.iter().find_map(|line| line.parse().ok())).ok_or(Errno::IO)?;
    let mut read = [0; 8];
    PeerMemory::CrossMemory(pid).read(address, &mut read)?;
    if read == PROBE { Ok(()) } else { Err(Errno::IO.into()) }
}

fn peer_memory() -> Finding {
    let Err(error) = probe_peer() else {
        return Finding("process_vm_readv reaches another process".into(), Verdict::Good);
    };
    let fix = match setting("kernel/yama/ptrace_scope") {
        Some(1..) => "sudo sysctl kernel.yama.ptrace_scope=0",
        _ => "allow process_vm_readv and process_vm_writev in the seccomp profile (docker run --cap-add SYS_PTRACE)",
    };
    Finding(format!("refused ({error}), so large messages take two copies"), Verdict::Lack(fix.into()))
}

fn address_space() -> Finding {
    let limits = [(Resource::As, "-v", LEAST_ADDRESS_SPACE), (Resource::Fsize, "-f", engine::SHARED_FILE_BYTES as u64)];
    let too_low = |(resource, flag, needed)| {
        getrlimit(resource).current.filter(|&limit| limit < needed).map(|limit| (flag, limit, needed))
    };
    match limits.into_iter().find_map(too_low) {
        None => Finding("ulimit -v and -f allow the sparse mappings".into(), Verdict::Good),
        Some((flag, limit, needed)) => {
            let fact = format!(
                "ulimit {flag} allows {}, and shared memory needs {}",
                bytes(limit as f64),
                bytes(needed as f64)
            );
            Finding(fact, Verdict::Bar(format!("ulimit {flag} unlimited")))
        }
    }
}

fn roce_port(fabric: &agent::Fabric) -> Finding {
    if engine::is_set("SOFTFABRIC_LOCAL_ONLY") {
        return Finding("not tried, as SOFTFABRIC_LOCAL_ONLY is set".into(), Verdict::Good);
    }
    let is_ours = || Observer::new(fabric).and_then(|observer| observer.has_port()).unwrap_or(false);
    let (fact, fix) =
        match agent::probe_port(engine::Settings::from_environment().ok().and_then(|settings| settings.address)) {
            Ok(()) => return Finding("free".into(), Verdict::Good),
            Err(PortError::OtherFabric) if is_ours() => {
                return Finding(format!("held by fabric {fabric}"), Verdict::Good);
            }
            Err(PortError::OtherFabric) => {
                ("held by another fabric".into(), "use that --fabric, give each its own --address, or end its programs")
            }
            Err(PortError::InUse) => {
                ("in use".into(), "find its owner with `ss -ulpn`; for Soft-RoCE, sudo rmmod rdma_rxe")
            }
            Err(error) => (error.to_string(), "allow UDP sockets, or use --link iwarp"),
        };
    Finding(format!("{fact}, so RoCE reaches this host only"), Verdict::Lack(fix.into()))
}

fn socket_buffers() -> Finding {
    let granted = || {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        sockopt::set_socket_recv_buffer_size(&socket, 4 * GOOD_BUFFER)?;
        sockopt::set_socket_send_buffer_size(&socket, 4 * GOOD_BUFFER)?;
        // The kernel reports twice what it was allowed to grant.
        rustix::io::Result::Ok(
            sockopt::socket_recv_buffer_size(&socket)?.min(sockopt::socket_send_buffer_size(&socket)?) / 2,
        )
    };
    let fix = || Verdict::Lack(format!("sudo sysctl net.core.rmem_max={0} net.core.wmem_max={0}", 4 * GOOD_BUFFER));
    match granted() {
        Ok(size @ GOOD_BUFFER..) => Finding(bytes(size as f64), Verdict::Good),
        Ok(size) => Finding(format!("{}, so RoCE loses packets in bursts and is slower", bytes(size as f64)), fix()),
        Err(errno) => Finding(format!("cannot be tried: {errno}"), Verdict::Lack("allow UDP sockets".into())),
    }
}

fn mtu() -> Finding {
    let port = Port::discover();
    let interface = port.gid(0).map(|entry| entry.interface).unwrap_or_default();
    let fact = format!("{} on {interface}", port.mtu().bytes());
    match port.mtu() {
        Mtu::Bytes4096 => Finding(fact, Verdict::Good),
        _ => Finding(
            format!("{fact}, so a larger path_mtu or datagram fails"),
            Verdict::Lack(format!(
                "give `run` --mtu 4096 on one host, or where the network carries jumbo frames, sudo ip link set {interface} mtu 9000"
            )),
        ),
    }
}

/// Makes one, as each of its steps may be what is refused.
fn cluster() -> Finding {
    let made = std::env::current_exe().and_then(|own| {
        let fabric = format!("doctor-{}", std::process::id());
        Command::new(&own).args(["cluster", "-n", "1", "--fabric", &fabric, "--", "true"]).output()
    });
    let failure = match made {
        Ok(output) if output.status.success() => return Finding("namespaces can be made".into(), Verdict::Good),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim_start_matches("softfabric: cluster: ").to_owned(),
        Err(error) => error.to_string(),
    };
    let fix = crate::cluster::ADVICE.replace('\n', "\n      ");
    Finding(failure.lines().next().unwrap_or_default().into(), Verdict::Lack(fix))
}

/// The report, and whether programs can run.
pub fn run(FabricOption { fabric }: &FabricOption) -> (String, bool) {
    let findings = [
        ("cross-memory attach", peer_memory()),
        ("shared memory", address_space()),
        ("UDP port 4791", roce_port(fabric)),
        ("socket buffers", socket_buffers()),
        ("RoCE MTU", mtu()),
        ("cluster", cluster()),
    ];
    let describe = |(subject, Finding(fact, verdict)): &(&str, Finding)| match verdict {
        Verdict::Good => format!("ok    {subject}: {fact}\n"),
        Verdict::Lack(fix) => format!("note  {subject}: {fact}\n      fix: {fix}\n"),
        Verdict::Bar(fix) => format!("FAIL  {subject}: {fact}\n      fix: {fix}\n"),
    };
    (findings.iter().map(describe).collect(), !findings.iter().any(|(_, finding)| matches!(finding.1, Verdict::Bar(_))))
}
