"""How to run each benchmark program and read its result. Every result is a mean over the run."""

import fcntl
import json
import os
import re
from contextlib import ExitStack
from dataclasses import replace

from .hosts import two_hosts
from .launch import BenchError, Cable, Launcher, free_port, require
from .model import Probe

_OVER_OFI = "--mca pml cm --mca mtl ofi --mca btl self --mca mtl_ofi_provider_include"
# The options of mpirun that choose each transport.
MPI_TRANSPORTS = {
    "UCX": "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any",
    "verbs;ofi_rxm": f"{_OVER_OFI} verbs;ofi_rxm",
    "softfabric": f"{_OVER_OFI} softfabric",
    # Open MPI 4 knows its shared memory only as vader, and 5 still takes that name.
    "sm": "--mca pml ob1 --mca btl self,vader",
    "TCP": "--mca pml ob1 --mca btl self,tcp",
}
# The transports that are not softfabric.
MPI_PEERS = ("sm", "TCP")


def last_figures(output: str, columns: int) -> list[float]:
    """The last line that holds just that many numbers."""
    for line in reversed(output.splitlines()):
        words = line.replace(",", " ").split()
        if len(words) == columns and all(re.fullmatch(r"\d+(\.\d*)?(e[-+]\d+)?", word) for word in words):
            return [float(word) for word in words]
    raise BenchError(f"no row of {columns} figures in:\n{output}")


def perftest(program: str, *options: str, shared_mapping: bool = False, link: str = "roce") -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        require(program, "perftest")
        port = free_port()
        command = [*launcher.under_softfabric(link), program, *options, "-F", f"-n{iterations}", f"-p{port}"]
        # An atomic has one size, and its programs refuse the option.
        if "atomic" not in program:
            command.append(f"-s{size}")
        if link == "iwarp":
            command.append("-R")
        if program.endswith("_bw"):
            # The search for the peak takes time that is quadratic in the iterations.
            command.append("--noPeak")
        else:
            # The table has two decimals, which at a tenth of a microsecond are too few.
            command.append("--output=latency")
        sides = [command.copy(), [*command, launcher.hosts.server_address]]
        with ExitStack() as files:
            for side in sides if shared_mapping else []:
                file = os.memfd_create("region", os.MFD_ALLOW_SEALING)
                files.callback(os.close, file)
                os.ftruncate(file, 2 * size + (1 << 20))
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
                # Peers find a memfd through a descriptor of its owner's, and perftest closes the one that it opens.
                path = f"/proc/{os.getpid()}/fd/{file}"
                side[:] = ["sh", "-c", 'exec "$@" 9<"$0"', path, *side, f"--mmap={path}"]
            output = launcher.pair(sides[0], sides[1], port)
        if program.endswith("_bw"):
            return 1e-6 / last_figures(output, 5)[4]
        return 1e-6 * last_figures(output, 1)[0]

    return probe


def ucx(test: str, *, is_ours: bool = False) -> Probe:
    """UCX runs over softfabric if `is_ours`, and otherwise over its own shared memory or TCP."""

    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        require("ucx_perftest", "ucx-utils")
        port = free_port()
        interface = launcher.hosts.interface
        transport = ["UCX_TLS=tcp", f"UCX_NET_DEVICES={interface}"] if interface else ["UCX_TLS=sm"]
        prefix = ["env", "UCX_TLS=rc_v", *launcher.under_softfabric()] if is_ours else ["env", *transport]
        command = [*prefix, "ucx_perftest", f"-p{port}"]
        options = [f"-t{test}", f"-s{size}", f"-n{iterations}", f"-w{min(10_000, iterations // 10)}", "-f", "-v"]
        figures = last_figures(launcher.pair(command, [*command, launcher.hosts.server_address, *options], port), 8)
        # The overall message rate has more digits than the latency, and is its reciprocal.
        return 1 / figures[7]

    return probe


def fi_pingpong(provider: str, endpoint: str) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        require("fi_pingpong", "libfabric-bin")
        port = free_port()
        prefix = launcher.under_softfabric() if provider == "softfabric" else []
        command = [*prefix, "fi_pingpong", f"-p{provider}", f"-e{endpoint}", f"-S{size}", f"-I{iterations}"]
        output = launcher.pair([*command, f"-B{port}"], [*command, f"-P{port}", launcher.hosts.server_address], port)
        # Of its columns, the last two are microseconds per transfer and millions of transfers per second.
        return 1e-6 * last_figures("\n".join(" ".join(line.split()[-2:]) for line in output.splitlines()), 2)[0]

    return probe


def rstream(*, over_tcp: bool = False, streams: bool = False) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        require("rstream", "rdmacm-utils")
        port = free_port()
        program = ["rstream", "-Ts"] if over_tcp else [*launcher.under_softfabric(), "rstream"]
        count, rounds = (iterations, 1) if streams else (1, iterations)
        command = [*program, f"-p{port}", f"-S{size}", f"-C{count}", f"-I{rounds}"]
        client = [*command, f"-s{launcher.hosts.server_address}"]
        # The last column is microseconds per transfer.
        return 1e-6 * float(launcher.pair(command, client, port, is_rdma_port=not over_tcp).split()[-1])

    return probe


def mpi(transport: str, kind: str) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        directory = f"{launcher.mpi}/bin/" if launcher.mpi else ""
        require(f"{directory}mpicc", "libopenmpi-dev")
        require(f"{directory}mpirun", "openmpi-bin")
        libraries = [f"-Wl,-rpath,{launcher.mpi}/lib"] if launcher.mpi else []
        program = launcher.build("mpi", *libraries, compiler=["env", "OMPI_CC=cc", f"{directory}mpicc"])
        # UCX 1.22 otherwise probes with an invalid key, which fails the queue pair.
        settings = ["UCX_TLS=rc_v,ud_v,self", "UCX_FENCE_MODE=weak"]
        prefix = [] if transport in MPI_PEERS else ["env", *settings, *launcher.under_softfabric()]
        rank = [*prefix, str(program), kind, str(iterations), str(size)]
        places = [["--host", host] if launcher.hosts.interface else [] for host in ("host1", "host2")]
        first, second = (
            [*place, "-n", "1", "taskset", "--cpu-list", str(cpu), *rank]
            for place, cpu in zip(places, launcher.cpus, strict=True)
        )
        # Ranks that seem to outnumber the cores would otherwise yield in every poll.
        common = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 0"
        options = f"{common} {MPI_TRANSPORTS[transport]}".split()
        return last_figures(launcher.alone([f"{directory}mpirun", *options, *first, ":", *second]), 1)[0]

    return probe


def own_pair(name: str, *arguments: str, is_ours: bool = True) -> Probe:
    """Runs NAME.c of this directory, which forks its own server."""

    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        prefix = launcher.under_softfabric() if is_ours else []
        program = [str(launcher.build(name, "-libverbs")), *arguments, *map(str, (iterations, size, *launcher.cpus))]
        return last_figures(launcher.alone([*prefix, *program]), 1)[0]

    return probe


def machine(limit: str) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        program = launcher.build("limits")
        output = launcher.alone([str(program), limit, *map(str, (iterations, size, *launcher.cpus))])
        return last_figures(output, 1)[0]

    return probe


def iperf3(launcher: Launcher, iterations: int, size: int) -> float:
    require("iperf3", "iperf3")
    port = free_port()
    client = ["iperf3", f"-p{port}", f"-c{launcher.hosts.server_address}", f"-n{iterations * size}", "--json"]
    received = json.loads(launcher.pair(["iperf3", f"-p{port}", "-s", "-1"], client, port))["end"]["sum_received"]
    return size * 8 / float(received["bits_per_second"])


def on_one_cpu(inner: Probe) -> Probe:
    """Runs a probe with its server and its client on the same CPU."""

    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        return inner(replace(launcher, cpus=(launcher.cpus[0], launcher.cpus[0])), iterations, size)

    return probe


def across(cable: Cable, inner: Probe) -> Probe:
    """Runs a probe with its server and its client on two hosts."""

    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        with two_hosts(launcher, cable) as hosts:
            return inner(replace(launcher, hosts=hosts), iterations, size)

    return probe
