//! `softfabric status`: what a fabric's processes hold and have done. `top` is the same, live.

pub mod display;
pub mod top;

use std::fmt::Write;

use display::{bytes, depth, device_label, peer, plural, ports_down, text};
use engine::status::{Counters, Depth, FabricStatus, Observer, ProcessStatus};

use crate::cluster::{self, Cluster};

/// The most queue pairs, completion queues and regions listed for one process. The JSON has them all.
const MAX_ROWS: usize = 32;
const MAX_COLUMNS: usize = 16;

#[derive(clap::Args)]
pub struct FabricOption {
    /// The fabric that the programs run on
    #[arg(long, global = true, value_name = "NAME", env = "SOFTFABRIC_FABRIC", default_value = "default")]
    pub fabric: agent::Fabric,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: FabricOption,

    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

/// The processes of this machine, and those of the fabric's cluster.
fn survey(fabric: &agent::Fabric) -> Result<FabricStatus, cluster::Error> {
    let cluster = Cluster::find(fabric)?;
    let mut status = FabricStatus { fabric: fabric.to_string(), ..FabricStatus::default() };
    if !cluster.as_ref().is_some_and(Cluster::is_around_us) {
        status = Observer::new(fabric)?.status()?;
    }
    status.merge(cluster.map(|cluster| cluster.status()).transpose()?.unwrap_or_default());
    Ok(status)
}

pub fn run(options: &Options) -> Result<String, cluster::Error> {
    let status = survey(&options.choice.fabric)?;
    Ok(if options.json { json(&status) } else { report(&status) })
}

/// JSON lets the control characters from 0x7f on stand as they are, and some terminals obey them.
fn json(status: &FabricStatus) -> String {
    let plain = serde_json::to_string_pretty(status).expect("every key is a string") + "\n";
    let escape =
        |next: char| if next.is_control() && next != '\n' { format!("\\u{:04x}", next as u32) } else { next.into() };
    if plain.contains(|next: char| next.is_control() && next != '\n') {
        plain.chars().map(escape).collect()
    } else {
        plain
    }
}

fn traffic(counters: Counters) -> String {
    let Counters { messages, wire_messages, wire_bytes, wire_bytes_received, errors, .. } = counters;
    let wire = match wire_messages + wire_bytes_received {
        0 => String::new(),
        _ => format!(" (on the wire {} out, {} in)", bytes(wire_bytes as f64), bytes(wire_bytes_received as f64)),
    };
    format!("{}, {}{wire}, {}", plural(messages, "message"), bytes(counters.bytes as f64), plural(errors, "error"))
}

fn report(status: &FabricStatus) -> String {
    let FabricStatus { fabric, totals, ended_processes, processes, hosts } = status;
    if processes.is_empty() && *ended_processes == 0 && hosts.is_empty() {
        return format!("Nothing runs on fabric {fabric}.\n");
    }
    let running = processes.chunk_by(|one, next| one.pid == next.pid).count();
    let mut out = format!("fabric {fabric}: {running} running, {ended_processes} ended; {}\n", traffic(*totals));
    let matrix = display::matrix(hosts, MAX_COLUMNS, |from, to| hosts[from].bytes_sent[to] as f64);
    out.extend((!matrix.is_empty()).then(|| format!("\n{}\n", matrix.join("\n"))));
    processes
        .iter()
        .try_for_each(|process| describe(process, device_label(status, process), &mut out))
        .expect("a string takes any text");
    out
}

fn describe(
    ProcessStatus { pid, name, answers, counters, resources, .. }: &ProcessStatus,
    device: String,
    out: &mut String,
) -> std::fmt::Result {
    let link = resources.link.as_deref().filter(|_| *answers).unwrap_or("not answering");
    let port = ports_down(resources).map_or(String::new(), |ports| format!(", {ports}"));
    writeln!(out, "\npid {pid} {}{device} ({}{port}): {}", text(name), text(link), traffic(*counters))?;
    if let Some(error) = &resources.last_error {
        writeln!(out, "  last error: {}", text(error))?;
    }
    for listener in &resources.listeners {
        writeln!(out, "  listens on {} ({})", listener.address, text(&listener.port_space))?;
    }
    for qp in resources.queue_pairs.iter().take(MAX_ROWS) {
        let to = peer(qp).map_or(String::new(), |peer| format!(" to {peer}"));
        let (send, receive) = (depth(qp.send_queue), depth(qp.receive_queue));
        write!(
            out,
            "  QP {:#x} {} {}{to}: send queue {send}, receive queue {receive}",
            qp.qpn,
            text(&qp.transport),
            text(&qp.state)
        )?;
        writeln!(out, "; {}, {}", plural(qp.counters.messages, "message"), bytes(qp.counters.bytes as f64))?;
        if qp.receives_dropped != 0 {
            let dropped = plural(qp.receives_dropped.into(), "receive");
            writeln!(out, "    a move to RESET has dropped {dropped}, and none has been posted since")?;
        }
        for (label, note) in [("waiting", &qp.waiting), ("error", &qp.last_error)] {
            note.iter().try_for_each(|note| writeln!(out, "    {label}: {}", text(note)))?;
        }
    }
    for cq in resources.completion_queues.iter().take(MAX_ROWS) {
        let (held, arming) =
            (depth(Some(Depth { used: cq.used, size: cq.size })), if cq.is_armed { "" } else { "not " });
        writeln!(out, "  CQ {}: {held} completions, {arming}armed", cq.number)?;
        if cq.is_armed && cq.used != 0 {
            writeln!(
                out,
                "    no event is due for the completions that it holds: a program must poll it empty after arming"
            )?;
        }
    }
    for region in resources.regions.iter().take(MAX_ROWS) {
        let (size, access) = (bytes(region.length as f64), text(&region.access.join("|")));
        let line = format!(
            "  region of {size} at {:#x}: lkey {:#x}, rkey {:#x} {access}",
            region.address, region.lkey, region.rkey
        );
        writeln!(out, "{}", line.trim_end())?;
    }
    let counts = [resources.queue_pairs.len(), resources.completion_queues.len(), resources.regions.len()];
    for (count, what) in counts.into_iter().zip(["more queue pair", "more CQ", "more region"]) {
        if count > MAX_ROWS {
            writeln!(out, "  and {}, which --json lists", plural((count - MAX_ROWS) as u64, what))?;
        }
    }
    Ok(())
}
