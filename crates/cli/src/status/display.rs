//! Figures and names as `status` and `top` show them.

use engine::status::{Depth, FabricStatus, ProcessStatus, QpStatus, Resources};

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

/// What follows a process's name, where the fabric has more than one device.
pub fn device_label(status: &FabricStatus, process: &ProcessStatus) -> String {
    let is_alone = status.processes.iter().all(|other| other.device == "soft0");
    if is_alone { String::new() } else { format!(" on {}", text(&process.device)) }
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
