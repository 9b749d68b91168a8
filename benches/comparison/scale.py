"""Whether costs grow with the number of objects, and what a large region, following pages and idling cost."""

from dataclasses import replace

from .launch import Launcher
from .model import Bound, Group, Row, Target, Unit

LARGE = 16 << 20


def _row(name: str, mode: str, count: int, size: int = 0, is_ours: bool = True) -> Row:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        command = [str(launcher.build("scale", "-libverbs")), mode, *map(str, (iterations, count, size))]
        return float(launcher.alone([*(launcher.under_softfabric() if is_ours else ()), *command]).split()[-1])

    return Row(name, size, Unit.MICROSECONDS, probe, first_iterations=20, is_ours=is_ours)


polls = [_row(f"empty poll with {count:,} idle queue pairs", "poll", count) for count in (2, 10_000)]
small = [_row(f"register and deregister among {count:,} regions", "register", count, 64) for count in (1000, 100_000)]
large = _row("register and deregister", "fresh", 0, LARGE)
touch = _row("first touch of each page", "touch", 0, LARGE, is_ours=False)
memfds = [_row(f"register a memfd among {count:,} descriptors", "memfd", count, 4096) for count in (10, 10_000)]
mallocs = [
    _row("malloc and free without softfabric", "malloc", 0, 512, is_ours=False),
    _row("malloc and free after a registered block was freed", "malloc", 0, 512),
    _row("malloc and free beside 100,000 regions", "malloc", 100_000, 512),
]
maps = [
    _row("mmap and munmap without softfabric", "mmap", 100_000, 65536, is_ours=False),
    _row("mmap and munmap beside 100,000 regions", "mmap", 100_000, 65536),
]
idle = replace(_row("idle program with an armed queue", "idle", 2), unit=Unit.CPU_SHARE, first_iterations=1)

GROUP = Group(
    "Scale",
    rows=(*polls, *small, large, touch, *memfds, *mallocs, *maps, idle),
    targets=(
        *(Target(many, Bound.AT_MOST, 1.5, (few,)) for few, many in (polls, small)),
        Target(large, Bound.AT_MOST, 1, (touch,)),
        Target(memfds[1], Bound.AT_MOST, 2, (memfds[0],)),
        *(Target(row, Bound.AT_MOST, 1.1, (mallocs[0],)) for row in mallocs[1:]),
        Target(maps[1], Bound.AT_MOST, 1.2, (maps[0],)),
        Target(idle, Bound.BELOW, 1),
    ),
)
