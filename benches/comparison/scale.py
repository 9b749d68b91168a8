"""Whether costs grow with the number of objects, what a large region costs, and what idling costs."""

from dataclasses import replace

from .launch import Launcher
from .model import Bound, Group, Row, Target, Unit

LARGE = 16 << 20


def _row(name: str, mode: str, count: int, size: int = 0) -> Row:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        command = [str(launcher.build("scale", "-libverbs")), mode, *map(str, (iterations, count, size))]
        return float(launcher.alone([*launcher.under_softfabric(), *command]).split()[-1])

    return Row(name, size, Unit.MICROSECONDS, probe, first_iterations=20)


polls = [_row(f"empty poll with {count:,} idle queue pairs", "poll", count) for count in (2, 10_000)]
small = [_row(f"register and deregister among {count:,} regions", "register", count, 64) for count in (1000, 100_000)]
large = _row("register and deregister", "register", 0, LARGE)
touch = replace(_row("first touch of each page", "touch", 0, LARGE), is_ours=False)
idle = replace(_row("idle program with an armed queue", "idle", 2), unit=Unit.CPU_SHARE, first_iterations=1)

GROUP = Group(
    "Scale",
    rows=(*polls, *small, large, touch, idle),
    targets=(
        *(Target(many, Bound.AT_MOST, 1.5, (few,)) for few, many in (polls, small)),
        Target(large, Bound.AT_MOST, 1, (touch,)),
        Target(idle, Bound.BELOW, 1),
    ),
)
