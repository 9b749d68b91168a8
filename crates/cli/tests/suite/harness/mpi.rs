//! Runs the MPI programs of `tests/c` on ranks of Open MPI, each under `softfabric run`.

use std::collections::BTreeSet;
use std::fs;

use super::{Fabric, Finished, Process, Recipe, Side, eventually, require};

const MPI: Recipe = Recipe { compiler: "mpicc", files: &[], libraries: &[], package: "libopenmpi-dev" };

/// Stands in for ssh. The test user cannot enter another host, so it leaves the command for a process that waits there.
const LAUNCHER: &str =
    r#"shift; echo "$@" >daemon.part; mv daemon.part daemon; while [ -d /proc/$PPID ]; do sleep 0.1; done"#;
/// The hosts have one name and one `/dev/shm`, where the files of their ranks would collide.
const FAR_SIDE: &str = "until [ -e daemon ]; do sleep 0.02; done; mkdir far
                        export TMPDIR=$PWD/far OMPI_MCA_btl_vader_backing_directory=$PWD/far; . ./daemon";

impl Fabric {
    /// `options` go to `mpirun`, and choose the transport. On two hosts, each gets two ranks. Every rank must succeed quietly.
    pub fn run_mpi(&self, options: &str) -> Finished {
        self.run_ranks("mpi", 4, options)
    }

    /// Runs steady ping-pongs and streams on only two ranks, so that both can be polling at the same moment.
    pub fn run_steady_mpi(&self, options: &str) -> Finished {
        self.run_ranks("mpi_steady", 2, options)
    }

    fn run_ranks(&self, program: &str, ranks: usize, options: &str) -> Finished {
        require("mpirun", "openmpi-bin");
        let program = self.install(&MPI.build(program));
        let mut mpirun = self.plain("mpirun");
        // The ranks outnumber the cores, and one that has a namespace of its own is root there.
        let common = "--oversubscribe --bind-to none --allow-run-as-root --mca mpi_yield_when_idle 1";
        mpirun.args(["-n", &ranks.to_string()]);
        mpirun.env("TMPDIR", self.home()).args(common.split(' ')).args(options.split_whitespace());
        let far_side = self.hosts.as_ref().map(|_| {
            fs::write(self.home().join("launcher"), LAUNCHER).unwrap();
            mpirun.args(["--mca", "plm_rsh_agent", "sh launcher", "--leave-session-attached", "--host"]);
            mpirun.arg(Side::BOTH.map(|side| format!("{}:{}", side.ipv4(), ranks / 2)).join(","));
            Process::start(self.plain_on(Side::Client, "sh").args(["-c", FAR_SIDE]))
        });
        if far_side.is_none() {
            mpirun.args(["--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo"]);
        }
        let mpirun = Process::start(mpirun.arg(self.binary()).args(["run", "--", &program]));
        let has_succeeded = eventually(|| mpirun.has_ended()) && !mpirun.has_failed();
        assert!(has_succeeded, "{mpirun}\n{}", far_side.map(|process| process.to_string()).unwrap_or_default());

        let finished = mpirun.succeed_quietly();
        let hosts: Vec<_> = finished.stdout.lines().filter_map(|line| line.split_once(" is right on ")).collect();
        let distinct: BTreeSet<_> = hosts.iter().map(|(_, host)| host).collect();
        assert_eq!((hosts.len(), distinct.len()), (ranks, 1 + usize::from(self.hosts.is_some())), "{finished:?}");
        finished
    }
}
