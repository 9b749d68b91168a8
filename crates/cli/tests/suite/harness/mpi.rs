//! Runs the MPI programs of `tests/c` on ranks of Open MPI.

use std::collections::BTreeSet;

use super::{Fabric, Finished, Process, Recipe, require};

const MPI: Recipe = Recipe { compiler: "mpicc", files: &[], libraries: &[], package: "libopenmpi-dev" };

impl Fabric {
    /// `options` go to `mpirun`, and choose the transport. Every rank must succeed quietly.
    pub fn run_mpi(&self, options: &str) -> Finished {
        self.run_ranks("mpi", 4, options)
    }

    /// Runs steady ping-pongs and streams on only two ranks, so that both can be polling at the same moment.
    pub fn run_steady_mpi(&self, options: &str) -> Finished {
        self.run_ranks("mpi_steady", 2, options)
    }

    fn run_ranks(&self, program: &str, ranks: usize, options: &str) -> Finished {
        let (program, mut mpirun) = (self.install(&MPI.build(program)), self.plain("mpirun"));
        // The ranks outnumber the cores.
        let common =
            "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca plm isolated --mca oob_tcp_if_include lo";
        mpirun
            .env("TMPDIR", self.home())
            .args(["-n", &ranks.to_string()])
            .args(common.split(' '))
            .args(options.split_whitespace());
        check(mpirun.arg(self.binary()).args(["run", "--", &program]), ranks, 1)
    }

    /// Runs four ranks in a cluster of this many hosts, between which a megabyte must go by RDMA. `line` is `mpirun`'s, with
    /// `{}` for the program.
    pub fn run_mpi_in_cluster(&self, hosts: usize, flags: &str, line: &str) -> Finished {
        let script = format!(
            "mpirun {} && softfabric status --json >status",
            line.replace("{}", &self.install(&MPI.build("mpi")))
        );
        let mut cluster = self.cluster(&format!("-n {hosts} --require-rdma {flags}"), &["sh", "-c", &script]);
        let finished = check(cluster.env("TMPDIR", self.home()), 4, hosts);
        let status: serde_json::Value =
            serde_json::from_slice(&std::fs::read(self.home().join("status")).unwrap()).unwrap();
        assert!(status["hosts"][0]["bytes_sent"][1].as_u64() > Some(1 << 20), "{status}");
        finished
    }
}

fn check(command: &mut std::process::Command, ranks: usize, hosts: usize) -> Finished {
    require("mpirun", "openmpi-bin");
    let finished = Process::start(command).succeed_quietly();
    let lines: Vec<_> = finished.stdout.lines().filter_map(|line| line.split_once(" is right on ")).collect();
    let distinct: BTreeSet<_> = lines.iter().map(|(_, host)| host).collect();
    assert_eq!((lines.len(), distinct.len()), (ranks, hosts), "{finished:?}");
    finished
}
