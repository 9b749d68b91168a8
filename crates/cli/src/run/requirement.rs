//! `--require-rdma`: fails a run whose programs have quietly gone round the device.

use std::io;
use std::os::fd::OwnedFd;

use engine::tally::{self, Tally};
use sys::Segment;

use crate::status::display::bytes;

pub const EXIT_STATUS: i32 = 67;

const ADVICE: &str =
    "Libraries prefer shared memory on one host, and fall back to TCP in silence. To make them use RDMA:
  MPI        softfabric cluster -n 2 -- mpirun PROGRAM, which sets its variables unless you have
  UCX        UCX_TLS=rc_v,ud_v,self
  libfabric  FI_PROVIDER=softfabric, or 'verbs;ofi_rxm'
  NCCL       NCCL_NET=IB, with each rank on its own host of a cluster";

/// Reads an amount such as `1500`, `64KiB` or `1.5 MB`.
pub fn amount(text: &str) -> Result<u64, &'static str> {
    let amount = parse_size::parse_size(text.trim()).ok().filter(|&amount| amount != 0);
    amount.ok_or("give a positive number of bytes, perhaps with a unit such as kB, MB, GB, KiB, MiB or GiB")
}

/// What to say of a run that has moved too little.
pub fn shortfall(moved: u64, least: u64) -> Option<String> {
    let fact = match moved {
        _ if moved >= least => return None,
        0 => "no data went through a device".to_owned(),
        _ => format!("only {} went through a device, and not {}", bytes(moved as f64), bytes(least as f64)),
    };
    Some(format!("softfabric: --require-rdma: {fact}. {ADVICE}\n"))
}

/// The count of one `run`.
pub struct Count {
    tally: Segment<Tally>,
    _file: OwnedFd,
    locator: u64,
    /// That of a `run` around this one.
    outer: Option<Segment<Tally>>,
}

impl Count {
    pub fn new() -> io::Result<Self> {
        let (tally, _file, locator) = Tally::create()?;
        Ok(Self { tally, _file, locator, outer: Tally::open(Tally::inherited_locator()) })
    }

    pub fn variable(&self) -> super::Variable {
        (tally::VARIABLE, self.locator.to_string().into())
    }

    pub fn finish(self) -> u64 {
        self.outer.iter().for_each(|outer| outer.add(&self.tally));
        self.tally.bytes()
    }
}
