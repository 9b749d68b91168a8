//! The flags of `run` and `cluster` that fail a program which has itself succeeded.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use super::findings::Findings;
use super::{Error, Flags, requirement};

#[derive(clap::Args)]
#[group(id = "verdict")]
pub struct Options {
    /// Check as with --check, and write the findings to this file as JSON
    #[arg(long, value_name = "FILE", help_heading = "Debugging", group = "checking")]
    check_report: Option<PathBuf>,

    /// Exit with 67 unless data went through a device, or at least this much, as in --require-rdma=1MB
    #[arg(long, value_name = "BYTES", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(help_heading = "Debugging", value_parser = requirement::amount)]
    require_rdma: Option<u64>,
}

pub struct Verdict {
    pub findings: Option<Findings>,
    pub least_bytes: Option<u64>,
}

impl Options {
    /// Also gives `flags` their seed.
    pub fn prepare(self, Flags { tools, quiet, .. }: &mut Flags) -> Result<Verdict, Error> {
        tools.check |= self.check_report.is_some();
        let (tells_seed, seed) = (tools.seed.is_none() && !*quiet, tools.choose_seed(*quiet));
        let findings = tools.check.then(|| Findings::new(self.check_report, seed, tells_seed)).transpose()?;
        Ok(Verdict { findings, least_bytes: self.require_rdma })
    }
}

impl Verdict {
    /// Returns how the command is to end, when its program has ended so and `moved` bytes went through a device.
    pub fn conclude(self, status: ExitStatus, moved: u64) -> ExitStatus {
        let code = self.findings.map_or(0, |findings| findings.conclude(status.success()));
        let shortfall =
            self.least_bytes.filter(|_| status.success()).and_then(|least| requirement::shortfall(moved, least));
        shortfall.iter().for_each(|text| _ = std::io::stderr().write_all(text.as_bytes()));
        match code {
            _ if !status.success() => status,
            0 if shortfall.is_some() => ExitStatus::from_raw(requirement::EXIT_STATUS << 8),
            code => ExitStatus::from_raw(code << 8),
        }
    }
}
