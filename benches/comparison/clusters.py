"""What a cluster costs by itself."""

import time

from .launch import Launcher
from .model import Bound, Group, Probe, Row, Target, Unit

IDLE_HOSTS = 64


def _lifetime(hosts: int) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        start = time.monotonic()
        for _ in range(iterations):
            launcher.alone([str(launcher.softfabric), "cluster", f"-n{hosts}", "true"])
        return (time.monotonic() - start) / iterations

    return probe


def _in_idle_cluster(launcher: Launcher, script: str) -> list[int]:
    output = launcher.alone([str(launcher.softfabric), "cluster", f"-n{IDLE_HOSTS}", "sh", "-c", script])
    return [int(word) for word in output.split()]


def _memory(launcher: Launcher, iterations: int, size: int) -> float:
    """The kernel's share shows only in the machine's figures, and it takes a while to free an earlier cluster's."""
    used = (
        "awk '/^(AnonPages|Shmem|SUnreclaim|Percpu|KernelStack|PageTables):/ { n += $2 } END { print n }' /proc/meminfo"
    )
    time.sleep(3)
    before = int(launcher.alone(["sh", "-c", used]))
    return (_in_idle_cluster(launcher, used)[0] - before) * 1024 / IDLE_HOSTS


def _cpu(launcher: Launcher, iterations: int, size: int) -> float:
    """An idle cluster has no process but its first. The result is for all its hosts together."""
    nanoseconds = """cat /proc/1/task/*/schedstat | awk '{ n += $1 } END { printf "%.0f\\n", n }'"""
    before, after = _in_idle_cluster(launcher, f"sleep 0.2; {nanoseconds}; sleep 1; {nanoseconds}")
    return (after - before) * 1e-9


small, large = (
    Row(f"cluster -n {hosts} -- true", 0, Unit.SECONDS, _lifetime(hosts), first_iterations=1) for hosts in (4, 64)
)
memory = Row("memory of an idle host", 0, Unit.KIBIBYTES, _memory)
cpu = Row(f"{IDLE_HOSTS} idle hosts", 0, Unit.CPU_SHARE, _cpu)

GROUP = Group(
    "Cluster",
    rows=(small, large, memory, cpu),
    targets=(
        Target(small, Bound.AT_MOST, 0.3),
        Target(large, Bound.AT_MOST, 3),
        Target(memory, Bound.BELOW, 4880),
        Target(cpu, Bound.BELOW, 0.1),
    ),
)
