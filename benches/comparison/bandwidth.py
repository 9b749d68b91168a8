"""Streams of sends, writes and reads, against UCX on its own shared memory."""

from .model import Bound, Group, Row, Target, Unit
from .probes import perftest, ucx

# For each size, the least ratio to UCX.
RATIOS = {4 << 10: 1.2, 8 << 10: 1.2, 32 << 10: 2.0, 64 << 10: 2.0, 128 << 10: 1.7, 1 << 20: 1.7}
PROGRAMS = ("ib_send_bw", "ib_write_bw", "ib_read_bw")

ours = {size: [Row(program, size, Unit.BANDWIDTH, perftest(program)) for program in PROGRAMS] for size in RATIOS}
theirs = {size: Row("UCX tag_bw", size, Unit.BANDWIDTH, ucx("tag_bw"), is_ours=False) for size in RATIOS}

GROUP = Group(
    "Bandwidth",
    rows=tuple(row for size in RATIOS for row in (*ours[size], theirs[size])),
    targets=tuple(Target(row, Bound.AT_LEAST, RATIOS[size], (theirs[size],)) for size in RATIOS for row in ours[size]),
)
