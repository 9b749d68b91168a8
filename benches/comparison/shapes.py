"""The ways in which libraries post and poll, each against the plainest."""

from .model import Bound, Group, Row, Target, Unit
from .one_host import SMALL
from .probes import own_pair

ORDINARY = (
    "armed_but_polled",
    "solicited",
    "header_and_body_inline",
    "header_and_body",
    "write_with_immediate",
    "ibv_wr_calls",
    "two_cqs",
    "sixteen_qps_in_turn",
    "beside_256_idle_qps",
    "work_between_messages",
)
# These regions may fault, so only the kernel can copy to and from them.
MAY_FAULT = ("on_demand_region", "region_in_a_file")
WORK_SECONDS = 100e-6


def _latency(shape: str) -> Row:
    work = WORK_SECONDS if shape == "work_between_messages" else 0
    return Row(f"{shape} latency", SMALL, Unit.MICROSECONDS, own_pair("shapes", shape, "latency"), 2, work_seconds=work)


def _rate(shape: str) -> Row:
    return Row(f"{shape} rate", SMALL, Unit.MESSAGE_RATE, own_pair("shapes", shape, "stream"), first_iterations=20_000)


latencies = {shape: _latency(shape) for shape in ("plain", *ORDINARY, *MAY_FAULT)}
rates = {shape: _rate(shape) for shape in latencies}

GROUP = Group(
    "Shapes",
    rows=(*latencies.values(), *rates.values()),
    targets=(
        *(Target(latencies[shape], Bound.AT_MOST, 2, (latencies["plain"],)) for shape in ORDINARY),
        *(Target(latencies[shape], Bound.AT_MOST, 8, (latencies["plain"],)) for shape in MAY_FAULT),
        *(Target(rates[shape], Bound.AT_LEAST, 0.5, (rates["plain"],)) for shape in ORDINARY),
        *(Target(rates[shape], Bound.AT_LEAST, 0.1, (rates["plain"],)) for shape in MAY_FAULT),
    ),
)
