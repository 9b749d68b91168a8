"""RoCE v2 and iWARP between two hosts of a cluster, against TCP between the same two."""

from .launch import Cable
from .model import Bound, Group, Row, Target, Unit
from .one_host import LARGE, SMALL
from .probes import MPI_PEERS, MPI_TRANSPORTS, across, fi_pingpong, iperf3, mpi, perftest, ucx

CLEAN = Cable()
LOSSY = Cable(loss_percent=1)
JUMBO = Cable(mtu=4096)

send_lat = Row("RoCE ib_send_lat", SMALL, Unit.MICROSECONDS, across(CLEAN, perftest("ib_send_lat")), 2)
iwarp_lat = Row("iWARP ib_send_lat", SMALL, Unit.MICROSECONDS, across(CLEAN, perftest("ib_send_lat", link="iwarp")), 2)
tcp_lat = Row("fi_pingpong tcp", SMALL, Unit.MICROSECONDS, across(CLEAN, fi_pingpong("tcp", "msg")), 2, is_ours=False)
provider_lat = Row(
    "RoCE fi_pingpong softfabric", SMALL, Unit.MICROSECONDS, across(CLEAN, fi_pingpong("softfabric", "rdm")), 2
)
write_lat = Row("RoCE ib_write_lat", SMALL, Unit.MICROSECONDS, across(CLEAN, perftest("ib_write_lat")), 2)

rates = [
    Row(f"{label} {program}", SMALL, Unit.MESSAGE_RATE, across(CLEAN, perftest(program, link=label.lower())))
    for label in ("RoCE", "iWARP")
    for program in ("ib_send_bw", "ib_write_bw")
]
tag_rate = Row("UCX tag_bw tcp", SMALL, Unit.MESSAGE_RATE, across(CLEAN, ucx("tag_bw")), is_ours=False)

write_bw = Row("RoCE ib_write_bw", LARGE, Unit.BANDWIDTH, across(CLEAN, perftest("ib_write_bw")))
lossy_bw = Row("RoCE ib_write_bw at 1% loss", LARGE, Unit.BANDWIDTH, across(LOSSY, perftest("ib_write_bw")))
iwarp_bw = Row("iWARP ib_write_bw", LARGE, Unit.BANDWIDTH, across(CLEAN, perftest("ib_write_bw", link="iwarp")))
put_bw = Row("UCX ucp_put_bw tcp", LARGE, Unit.BANDWIDTH, across(CLEAN, ucx("ucp_put_bw")), is_ours=False)
tcp_bw = Row("iperf3", LARGE, Unit.BANDWIDTH, across(CLEAN, iperf3), is_ours=False)

GROUP = Group(
    "Two hosts",
    rows=(
        *(send_lat, write_lat, iwarp_lat, provider_lat, tcp_lat),
        *(*rates, tag_rate),
        *(write_bw, lossy_bw, iwarp_bw, put_bw, tcp_bw),
    ),
    targets=(
        Target(send_lat, Bound.AT_MOST, 1.0, (tcp_lat,)),
        Target(write_lat, Bound.AT_MOST, 4.0, (send_lat,)),
        *(Target(rate, Bound.AT_LEAST, 2.0, (tag_rate,)) for rate in rates),
        Target(rates[2], Bound.AT_LEAST, 0.7, (rates[3],)),
        Target(write_bw, Bound.AT_LEAST, 1.0, (put_bw,)),
        Target(write_bw, Bound.AT_LEAST, 1.0, (tcp_bw,)),
        Target(lossy_bw, Bound.AT_LEAST, 0.25, (write_bw,)),
        Target(iwarp_lat, Bound.AT_MOST, 1.0, (tcp_lat,)),
        Target(iwarp_bw, Bound.AT_LEAST, 0.8, (tcp_bw,)),
        Target(provider_lat, Bound.AT_MOST, 1.0, (tcp_lat,)),
    ),
)


def _mpi_rows(kind: str, size: int, unit: Unit) -> dict[str, Row]:
    label, messages = ("ping-pong", 2) if kind == "latency" else (kind, 1)
    return {
        over: Row(
            f"MPI {label} between hosts over {over}",
            size,
            unit,
            across(JUMBO, mpi(over, kind)),
            messages,
            is_ours=over not in MPI_PEERS,
        )
        for over in MPI_TRANSPORTS
        if over != "sm"
    }


# Each with the bound on its ratio to TCP.
_mpi_tables = [
    *((_mpi_rows("latency", size, Unit.MICROSECONDS), Bound.AT_MOST, 1.25) for size in (8, 4 << 10, 64 << 10)),
    (_mpi_rows("stream", 8, Unit.MESSAGE_RATE), Bound.AT_LEAST, 4),
    *((_mpi_rows("stream", size, Unit.BANDWIDTH), Bound.AT_LEAST, 1.5) for size in (4 << 10, 64 << 10, 1 << 20)),
]

MPI = Group(
    "Open MPI between hosts",
    rows=tuple(row for rows, _, _ in _mpi_tables for row in rows.values()),
    targets=tuple(
        Target(row, bound, limit, (rows["TCP"],))
        for rows, bound, limit in _mpi_tables
        for row in rows.values()
        if row.is_ours
    ),
)
