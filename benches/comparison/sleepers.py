"""Programs that sleep until an event comes, against ones that poll and against TCP."""

from .model import Bound, Group, Row, Target, Unit
from .one_host import SMALL, send_rate
from .probes import own_pair, perftest

REQUEST = 64


def _server(transport: str, connections: int) -> Row:
    is_ours = transport == "RDMA"
    probe = own_pair("sleepers", transport.lower(), str(connections), is_ours=is_ours)
    name = f"epoll server with {connections} {transport} connections"
    return Row(name, REQUEST, Unit.MESSAGE_RATE, probe, first_iterations=10_000, is_ours=is_ours)


event_rate = Row("ib_send_bw -e", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw", "-e"))
servers = [(_server("RDMA", connections), _server("TCP", connections)) for connections in (50, 500)]

GROUP = Group(
    "Sleepers",
    rows=(event_rate, send_rate, *(row for pair in servers for row in pair)),
    targets=(
        Target(event_rate, Bound.AT_LEAST, 0.2, (send_rate,)),
        *(Target(rdma, Bound.AT_LEAST, 1.5, (tcp,)) for rdma, tcp in servers),
    ),
)
