"""Sends between two processes of one host, at every power of two, beside UCX and libfabric."""

from dataclasses import replace

from . import bandwidth
from .model import Bound, Group, Row, Target, Unit
from .probes import fi_pingpong, perftest, ucx

SIZES = [1 << power for power in range(3, 24)]
FIRST_RUN_BYTES = 128 << 20
# The table of small sends has the targets for latencies up to this size.
LARGEST_SMALL = 64


def beside_ucx(program: str, test: str, size: int, unit: Unit) -> tuple[Row, Row]:
    messages = 2 if unit is Unit.MICROSECONDS else 1
    iterations = min(1000, FIRST_RUN_BYTES // size)
    ours = Row(program, size, unit, perftest(program), messages, iterations)
    return ours, Row(f"UCX {test}", size, unit, ucx(test), messages, iterations, is_ours=False)


latencies = [beside_ucx("ib_send_lat", "tag_lat", size, Unit.MICROSECONDS) for size in SIZES]
bandwidths = [beside_ucx("ib_send_bw", "tag_bw", size, Unit.BANDWIDTH) for size in SIZES]
# Debian's libfabric has no program that streams, so its bandwidth is that of this ping-pong.
ping_pongs = [replace(peer, program="fi_pingpong shm", probe=fi_pingpong("shm", "rdm")) for _, peer in latencies]

GROUP = Group(
    "Sizes",
    rows=(*(row for pair in (*latencies, *bandwidths) for row in pair), *ping_pongs),
    targets=(
        *(Target(ours, Bound.AT_MOST, 1.0, (theirs,)) for ours, theirs in latencies if ours.size > LARGEST_SMALL),
        *(
            Target(ours, Bound.AT_LEAST, 1.0, (theirs,))
            for ours, theirs in bandwidths
            if ours.size not in bandwidth.RATIOS
        ),
    ),
)
