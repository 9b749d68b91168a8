"""InfiniBand subnets: management beside ibsim, and data on a large topology."""

import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from .launch import Launcher, free_port, require
from .model import Bound, Group, Probe, Row, Target, Unit
from .probes import last_figures

LARGE = 8192
PROGRAMS = 500
_SBIN = ["env", f"PATH={os.environ['PATH']}:/usr/sbin"]
# Prints the nanoseconds that $2 runs of the command $1 take.
_TIMED = """export OSM_TMP_DIR=$PWD OSM_CACHE_DIR=$PWD; start=$(date +%s%N)
    for _ in $(seq "$2"); do $1 >/dev/null 2>&1 || exit; done; echo $(($(date +%s%N) - start))"""


def _run(launcher: Launcher, topology: str, *flags: str) -> list[str]:
    return [*_SBIN, *launcher.under_softfabric("ib")[:-1], "--topology", topology, *flags, "--"]


def _file(launcher: Launcher) -> Path:
    """$TOPOLOGY names the output of ibnetdiscover. Without it, a generated fat tree stands in."""
    file = Path(os.environ.get("TOPOLOGY", launcher.scratch / "topology")).resolve()
    if not file.exists():
        file.write_text(launcher.alone([*_run(launcher, "fat-tree:512"), "ibnetdiscover"]))
    return file


def _management(command: str, *, is_ours: bool) -> Probe:
    """Each sample starts a subnet that no manager has seen."""

    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        require("ibsim", "ibsim-utils opensm")
        file, total = str(_file(launcher)), 0
        for _ in range(iterations):
            timed = ["sh", "-c", _TIMED, "sh", command, "1"]
            if is_ours:
                total += int(launcher.alone([*_run(launcher, file, "--manager", "none"), *timed]))
                continue
            script = f"""ibsim -s -n {shlex.quote(file)} >/dev/null 2>&1 &
                until ibsim-run ibstat >/dev/null 2>&1; do sleep 0.05; done
                ibsim-run {shlex.join(timed)} 2>/dev/null; kill $!"""
            total += int(launcher.alone([*_SBIN, f"IBSIM_SOCKNAME=compare-{os.getpid()}", "sh", "-c", script]))
        return total * 1e-9 / iterations

    return probe


def _lifetime(topology: str, command: Sequence[str]) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        start = time.monotonic()
        for _ in range(iterations):
            launcher.alone([*_run(launcher, topology), *command])
        return (time.monotonic() - start) / iterations

    return probe


def _sends(program: str, *, is_large: bool) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        require(program, "perftest")
        port, flags = free_port(), ["--topology", f"fat-tree:{LARGE}"] if is_large else []
        is_rate = program.endswith("_bw")
        words = [
            program,
            "-F",
            f"-n{iterations}",
            f"-p{port}",
            f"-s{size}",
            "--noPeak" if is_rate else "--output=latency",
        ]
        server, client = (
            [*launcher.under_softfabric("ib")[:-1], *flags, "--node", node, "--", *words]
            for node in ("host1", f"host{LARGE}")
        )
        output = launcher.pair(server, [*client, launcher.hosts.server_address], port)
        return 1e-6 / last_figures(output, 5)[4] if is_rate else 1e-6 * last_figures(output, 1)[0]

    return probe


def _many_programs(launcher: Launcher, iterations: int, size: int) -> float:
    """Starts a server of ibping on each of so many nodes, and ends when each has answered."""
    script = f"""for n in $(seq {PROGRAMS}); do SOFTFABRIC_NODE=host$n ibping -S & all="$all $!"; done
        for n in $(seq {PROGRAMS}); do until ibping -f -c 1 $n | grep -q ' 1 received'; do :; done; done; kill $all"""
    return _lifetime(f"fat-tree:{LARGE}", ["sh", "-c", script])(launcher, iterations, size)


def _seconds(name: str, probe: Probe, *, is_ours: bool = True) -> Row:
    return Row(name, 0, Unit.SECONDS, probe, first_iterations=1, is_ours=is_ours)


tools = [
    (
        _seconds(name, _management(command, is_ours=True)),
        _seconds(f"{name} under ibsim", _management(command, is_ours=False), is_ours=False),
    )
    for name, command in (("opensm -o", "opensm -o -f opensm.log"), ("ibnetdiscover", "ibnetdiscover"))
]
starts = [
    _seconds(f"ibstat on a new fat tree of {size}", _lifetime(f"fat-tree:{size}", ["ibstat"]))
    for size in (LARGE // 8, LARGE)
]
latency, rate = (
    [
        Row(f"{program} on {where}", 8, unit, _sends(program, is_large=is_large), messages)
        for where, is_large in ((f"a fat tree of {LARGE}", True), ("the default tree", False))
    ]
    for program, unit, messages in (("ib_send_lat", Unit.MICROSECONDS, 2), ("ib_send_bw", Unit.MESSAGE_RATE, 1))
)

GROUP = Group(
    "Subnet",
    rows=(
        *(row for pair in tools for row in pair),
        *starts,
        _seconds(f"{PROGRAMS} programs start and answer", _many_programs),
        *latency,
        *rate,
    ),
    targets=(
        *(Target(ours, Bound.AT_MOST, 1, (peer,)) for ours, peer in tools),
        Target(starts[1], Bound.AT_MOST, 8, (starts[0],)),
        Target(latency[0], Bound.AT_MOST, 1.1, (latency[1],)),
        Target(rate[0], Bound.AT_LEAST, 0.9, (rate[1],)),
    ),
)
