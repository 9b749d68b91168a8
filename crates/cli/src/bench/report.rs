//! The results, as a table and as JSON.

use serde::Serialize;

use super::session::Timing;
use super::workload::{LARGE, Metric, SMALL, Verb, Workload};

#[derive(Serialize)]
pub struct Report {
    small_message_bytes: u32,
    large_message_bytes: u32,
    results: [Row; Verb::ALL.len()],
}

#[derive(Serialize)]
struct Row {
    operation: Verb,
    latency_seconds: Option<f64>,
    messages_per_second: Option<f64>,
    bytes_per_second: Option<f64>,
}

impl Report {
    pub fn new(timings: &[Timing]) -> Self {
        let seconds = |verb, metric| {
            let timing = timings.iter().find(|timing| timing.workload == Workload { verb, metric });
            timing.map(|timing| timing.seconds_per_message)
        };
        let results = Verb::ALL.map(|operation| Row {
            operation,
            latency_seconds: seconds(operation, Metric::Latency),
            messages_per_second: seconds(operation, Metric::Rate).map(f64::recip),
            bytes_per_second: seconds(operation, Metric::Bandwidth).map(|seconds| f64::from(LARGE) / seconds),
        });
        Self { small_message_bytes: SMALL, large_message_bytes: LARGE, results }
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("numbers and names only")
    }

    pub fn table(&self) -> String {
        let line = |name: &str, [latency, rate, bandwidth]: [String; 3]| {
            format!("{name:<12}{latency:>15}{rate:>20}{bandwidth:>19}\n")
        };
        let cell = |value: Option<f64>, scale: f64, unit| {
            value.map_or("-".into(), |value| format!("{:.2} {unit}", value * scale))
        };
        let titles = [
            format!("latency, {SMALL} B"),
            format!("message rate, {SMALL} B"),
            format!("bandwidth, {} MiB", LARGE >> 20),
        ];
        let mut table = line("", titles);
        for row in &self.results {
            let cells = [
                cell(row.latency_seconds, 1e6, "µs"),
                cell(row.messages_per_second, 1e-6, "M/s"),
                cell(row.bytes_per_second, 1e-9, "GB/s"),
            ];
            table += &line(row.operation.name(), cells);
        }
        table
            + "\nTwo processes, one reliable connection. Latency is one way for send and write, there and back for the rest."
    }
}
