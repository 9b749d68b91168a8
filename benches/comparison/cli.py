"""Compares softfabric with its peers and with the machine's limits, and prints Markdown tables."""

import argparse
import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from . import (
    bandwidth,
    clusters,
    connections,
    libraries,
    one_host,
    plots,
    report,
    rust_api,
    scale,
    shapes,
    sizes,
    sleepers,
    small_sends,
    subnets,
    two_hosts,
)
from .launch import BenchError, Launcher, require
from .sampling import take_samples

GROUPS = (
    *(one_host.GROUP, small_sends.GROUP, bandwidth.GROUP, shapes.GROUP, sleepers.GROUP),
    *(libraries.UCX, libraries.PROVIDER, libraries.MPI),
    *(sizes.GROUP, connections.GROUP, two_hosts.GROUP, two_hosts.MPI, clusters.GROUP),
    *(subnets.GROUP, scale.GROUP, rust_api.GROUP),
)
# Linux shares a CPU evenly between sessions, so beside programs in other sessions an idle loop would take half of it.
IN_SESSIONS = [group.title for group in (two_hosts.GROUP, two_hosts.MPI, clusters.GROUP, subnets.GROUP)]
RELEASE_BINARY = Path(__file__).resolve().parents[2] / "target/release/softfabric"


def main() -> int:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="rows with TEXT in their name, or the table of that title; may be repeated. The titles: "
        + ", ".join(group.title for group in GROUPS),
    )
    parser.add_argument("--rounds", type=int, default=5, help="samples of each row (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1.0, help="least length of a sample (default: %(default)s)")
    parser.add_argument("--cpus", type=int, nargs=2, default=allowed[:2], metavar="CPU", help="server's and client's")
    parser.add_argument("--softfabric", type=Path, default=RELEASE_BINARY, metavar="PATH", help="the binary to measure")
    parser.add_argument("--baseline", type=Path, metavar="PATH", help="a second binary, to measure in turn with it")
    parser.add_argument("--mpi", type=Path, metavar="PREFIX", help="where Open MPI is installed (default: on PATH)")
    parser.add_argument(
        "--plots",
        type=Path,
        metavar="DIRECTORY",
        help="where to draw the table of sizes, which runs only with this or --only",
    )
    options = parser.parse_args()

    # The table of sizes takes nearly as long as all the others together.
    offered = [group for group in GROUPS if group is not sizes.GROUP or options.only or options.plots]
    groups = [chosen for group in offered if (chosen := group.only(options.only or [""])).rows]
    if not groups:
        parser.error("--only matches none of: " + "; ".join(row.name for group in GROUPS for row in group.rows))
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    if len(set(options.cpus) & set(allowed)) != 2:
        parser.error(f"both sides spin, so they need two different CPUs out of {allowed}")
    if options.plots and not (options.plots.is_dir() and any(group.title == sizes.GROUP.title for group in groups)):
        parser.error(f"--plots needs a directory that exists, and rows of the table {sizes.GROUP.title}")
    if options.mpi and not (options.mpi / "bin/mpirun").is_file():
        parser.error(f"{options.mpi} has no bin/mpirun: micromamba create -p PREFIX -c conda-forge openmpi libfabric")
    for binary in (options.softfabric, options.baseline):
        if binary and not binary.is_file():
            parser.error(f"{binary} is missing: cargo build --release")

    with tempfile.TemporaryDirectory(prefix="softfabric-compare-") as scratch:
        mpi = options.mpi and options.mpi.resolve()
        binary = options.softfabric.resolve()
        launcher = Launcher(binary, (options.cpus[0], options.cpus[1]), Path(scratch), cluster=binary, mpi=mpi)
        baseline = options.baseline and replace(launcher, softfabric=options.baseline.resolve(), fabric="baseline")
        print(report.method(launcher.cpus, options.rounds, options.seconds))
        try:
            if options.plots:
                require("gnuplot", "gnuplot-nox")
            for group in groups:
                with nullcontext() if group.title in IN_SESSIONS else launcher.cpus_kept_awake():
                    samples, baseline_samples = take_samples(
                        launcher, baseline, group.rows, options.rounds, options.seconds
                    )
                print("\n" + report.results(group, samples, baseline_samples), flush=True)
                if options.plots and group.title == sizes.GROUP.title:
                    plots.draw(options.plots, samples)
        except BenchError as error:
            print(f"compare: {error}", file=sys.stderr)
            return 1
    return 0
