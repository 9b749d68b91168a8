"""What it costs to connect and disconnect, one connection at a time and with many open."""

from .launch import Launcher
from .model import Bound, Group, Probe, Row, Target, Unit

FEW = 1000
MANY = 10_000


def _probe(mode: str, count: int) -> Probe:
    def probe(launcher: Launcher, iterations: int, _size: int) -> float:
        program = launcher.build("connect", "-lrdmacm", "-libverbs")
        command = [str(program), mode, *map(str, (iterations, count, *launcher.cpus))]
        return float(launcher.alone([*launcher.under_softfabric(), *command]).split()[-1])

    return probe


def _at_once(mode: str, unit: Unit) -> list[Row]:
    return [Row(f"{mode} for each of {count:,} connections", 0, unit, _probe(mode, count)) for count in (FEW, MANY)]


rdma = Row("rdma_cm connect and disconnect", 0, Unit.MICROSECONDS, _probe("rdma", 1))
tcp = Row("loopback TCP connect and close", 0, Unit.MICROSECONDS, _probe("tcp", 1), is_ours=False)
times = _at_once("time", Unit.MICROSECONDS)
memories = _at_once("memory", Unit.KIBIBYTES)

GROUP = Group(
    "Connections",
    rows=(rdma, tcp, *times, *memories),
    targets=(
        Target(rdma, Bound.AT_MOST, 10, (tcp,)),
        *(Target(many, Bound.AT_MOST, 1.5, (few,)) for few, many in (times, memories)),
    ),
)
