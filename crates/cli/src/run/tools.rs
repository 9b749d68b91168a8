//! The flags of `run` and `env` that watch a program or break things for it.

use std::path::PathBuf;

use engine::Faults;
use engine::check::Kind;

use super::Error;

#[derive(clap::Args)]
#[command(next_help_heading = "Debugging", group = clap::ArgGroup::new("checking").multiple(true))]
pub struct Tools {
    /// Record the program's traffic for Wireshark
    #[arg(long, value_name = "FILE.pcapng")]
    pub capture: Option<PathBuf>,

    /// Print each call on stderr, with its arguments and result
    #[arg(long)]
    trace: bool,

    /// Report bugs that only some cards punish, and exit with 66 if there is one
    #[arg(long, group = "checking")]
    pub check: bool,

    /// With --check, pass over this kind of finding. May be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', requires = "checking", value_parser = Kind::NAMES)]
    allow: Vec<String>,

    /// Inject a fault, such as loss=1%, delay=5ms, bandwidth=1Gbit, ibv_reg_mr@3=ENOMEM, request@3=RETRY_EXC_ERR,
    /// connect@1=28 or soft1/port-down@2s..5s. A cluster also takes the words of `softfabric fault`, as in
    /// 'crash@2s host2'. May be repeated
    #[arg(long, value_name = "SPEC", env = "SOFTFABRIC_FAULT", value_parser = spec)]
    pub fault: Vec<String>,

    /// Repeat the random decisions of an earlier run
    #[arg(long, value_name = "N", env = "SOFTFABRIC_SEED")]
    pub seed: Option<u64>,
}

fn spec(text: &str) -> Result<String, engine::BadFault> {
    Some(text)
        .filter(|text| !text.is_empty() && !crate::fault::is_for_cluster(text))
        .map(str::parse::<Faults>)
        .transpose()
        .map(|_| text.to_owned())
}

impl Tools {
    fn faults(&self) -> String {
        self.fault.iter().map(String::as_str).filter(|spec| !spec.is_empty()).collect::<Vec<_>>().join(",")
    }

    fn has_random_faults(&self) -> bool {
        self.faults().parse().is_ok_and(|faults: Faults| faults.is_random())
    }

    /// Draws a seed unless there is one.
    pub fn choose_seed(&mut self, quiet: bool) -> u64 {
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        if self.seed.replace(seed).is_none() && self.has_random_faults() && !quiet {
            eprintln!("softfabric: to repeat these faults, add --seed {seed}");
        }
        seed
    }

    /// Returns the variables that turn the tools on.
    pub fn prepare(&mut self, devices: &[engine::DeviceSpec], quiet: bool) -> Result<Vec<super::Variable>, Error> {
        let mut variables = Vec::new();
        if let Some(file) = &self.capture {
            // The program may change its directory.
            let path = std::path::absolute(file);
            variables.push((
                "SOFTFABRIC_CAPTURE",
                path.map_err(|cause| Error::Capture { file: file.clone(), cause })?.into(),
            ));
        }
        if let Some(fault) = self.fault.iter().find(|text| crate::fault::is_for_cluster(text)) {
            return Err(Error::NeedsCluster(fault.clone()));
        }
        let faults = self.faults();
        faults.parse().iter().try_for_each(|faults: &Faults| faults.check_targets(devices))?;
        if self.check || self.has_random_faults() {
            variables.push(("SOFTFABRIC_SEED", self.choose_seed(quiet).to_string().into()));
        }
        variables.extend((!faults.is_empty()).then(|| ("SOFTFABRIC_FAULT", faults.into())));
        variables.extend(self.trace.then(|| ("SOFTFABRIC_TRACE", "1".into())));
        variables.extend(self.check.then(|| ("SOFTFABRIC_CHECK", "1".into())));
        variables.extend((!self.allow.is_empty()).then(|| ("SOFTFABRIC_ALLOW", self.allow.join(",").into())));
        Ok(variables)
    }
}
