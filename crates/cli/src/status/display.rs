//! Figures and names as `status` and `top` show them.

use agent::cluster::HostState;
use engine::status::{Depth, FabricStatus, HostStatus, ProcessStatus, QpStatus, Resources};

/// Makes text from another process safe to print, so that a terminal finds no control characters in it.
pub fn text(foreign: &str) -> String {
    let is_plain = |next: char| matches!(next, '\\' | '\'' | '"');
    foreign.chars().map(|next| if is_plain(next) { next.into() } else { next.escape_debug().to_string() }).collect()
}

/// Three digits at most, and the prefix of their unit.
fn scaled(mut value: f64) -> (String, &'static str) {
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while let Some(next) = prefixes.next().filter(|_| value >= 999.5) {
        (value, prefix) = (value / 1000.0, next);
    }
    (format!("{value:.*}", usize::from(!prefix.is_empty() && value < 99.95)), prefix)
}

pub fn bytes(count: f64) -> String {
    let (digits, prefix) = scaled(count);
    format!("{digits} {prefix}B")
}

pub fn number(count: f64) -> String {
    let (digits, prefix) = scaled(count);
    digits + prefix
}

pub fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn depth(queue: Option<Depth>) -> String {
    queue.map_or("-".into(), |Depth { used, size }| format!("{used}/{size}"))
}

/// What follows a process's name, where the fabric has more than one host or device.
pub fn device_label(status: &FabricStatus, process: &ProcessStatus) -> String {
    let is_alone = status.processes.iter().all(|other| other.device == "soft0");
    let place =
        Vec::from_iter(process.host.iter().chain((!is_alone).then_some(&process.device)).map(|name| text(name)));
    if place.is_empty() { String::new() } else { format!(" on {}", place.join(" ")) }
}

/// A line for each host, with what it has sent to each other. `cell` is given the places of the two.
/// Past `most_columns` hosts, each line names the three to which most has gone instead.
pub fn matrix(hosts: &[HostStatus], most_columns: usize, cell: impl Fn(usize, usize) -> f64) -> Vec<String> {
    let (is_wide, shown) =
        (hosts.len() > most_columns, |amount: f64| if amount == 0.0 { "-".into() } else { bytes(amount) });
    let row = |(from, host): (usize, &HostStatus)| {
        let mut cells = Vec::from_iter(hosts.iter().enumerate().map(|(to, other)| (cell(from, to), text(&other.name))));
        let cells: String = if is_wide {
            cells.retain(|&(amount, _)| amount != 0.0);
            cells.sort_by(|one, other| other.0.total_cmp(&one.0));
            let total = format!("{:>9}", shown(cells.iter().map(|(amount, _)| amount).sum()));
            total + &String::from_iter(cells.iter().take(3).map(|(amount, to)| format!(", {} to {to}", bytes(*amount))))
        } else {
            cells.iter().map(|&(amount, _)| format!("{:>9}", shown(amount))).collect()
        };
        let fault = match host.state {
            HostState::Paused => "  paused".to_owned(),
            HostState::Crashed => "  crashed".to_owned(),
            HostState::Up if host.cut_off_from.is_empty() => String::new(),
            HostState::Up => format!("  cut off from {}", text(&host.cut_off_from.join(", "))),
        };
        format!(
            "{:<8}{:<13}{cells}{fault}",
            text(&host.name),
            host.addresses.first().map_or(String::new(), ToString::to_string)
        )
    };
    let columns: String =
        if is_wide { "all hosts".into() } else { hosts.iter().map(|to| format!("{:>9}", text(&to.name))).collect() };
    let heading = (!hosts.is_empty()).then(|| format!("{:<14}{:>7}{columns}", "from", "to "));
    heading.into_iter().chain(hosts.iter().enumerate().map(row)).collect()
}

pub fn ports_down(resources: &Resources) -> Option<String> {
    match &resources.ports_down[..] {
        [] => None,
        [1] => Some("port down".into()),
        numbers => Some(format!("port {} down", Vec::from_iter(numbers.iter().map(u8::to_string)).join(" and "))),
    }
}

pub fn peer(qp: &QpStatus) -> Option<String> {
    let place = qp.peer_pid.map(|pid| format!("pid {pid}")).or(qp.peer_address.as_deref().map(text));
    match (qp.peer_qpn, place) {
        (Some(qpn), Some(place)) => Some(format!("{qpn:#x} ({place})")),
        (qpn, place) => qpn.map(|qpn| format!("{qpn:#x}")).or(place),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_to_three_digits() {
        let shown = [0.0, 999.4, 999.6, 99_960.0, 12_340_000.0, u64::MAX as f64].map(bytes);
        assert_eq!(shown, ["0 B", "999 B", "1.0 kB", "100 kB", "12.3 MB", "18.4 EB"]);
    }
}
