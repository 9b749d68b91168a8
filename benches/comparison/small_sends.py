"""The latency of small sends beside UCX's, and their rate on each kind of queue pair beside RC's."""

from .model import Bound, Group, Placement, Row, Target, Unit
from .one_host import SMALL, send_rate
from .probes import perftest
from .sizes import beside_ucx

latencies = [beside_ucx("ib_send_lat", "tag_lat", size, Unit.MICROSECONDS) for size in (8, 16, 32, 64)]
rates = [
    Row("ib_send_bw on UC", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw", "-cUC")),
    Row("ib_send_bw on UD", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw", "-cUD")),
    Row("ib_send_bw on InfiniBand", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw", link="ib")),
    # perftest gives the sum of the two directions.
    Row("ib_send_bw both ways", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw", "-b")),
]

GROUP = Group(
    "Small sends",
    rows=(*(row for pair in latencies for row in pair), send_rate, *rates),
    targets=(
        *(Target(ours, Bound.AT_MOST, 1.4, (theirs,), Placement.NEAR) for ours, theirs in latencies),
        *(Target(ours, Bound.AT_MOST, 0.75, (theirs,), Placement.FAR) for ours, theirs in latencies),
        *(Target(rate, Bound.AT_LEAST, 0.5, (send_rate,)) for rate in rates),
    ),
)
