"""UCX, libfabric and Open MPI on softfabric, against plain verbs and against their own shared memory."""

from .model import Bound, Group, Row, Target, Unit
from .one_host import LARGE, SMALL, atomic_lat, send_lat, send_rate, shm_lat, write_rate
from .probes import MPI_TRANSPORTS, fi_pingpong, mpi, ucx

STREAMED = 64 << 10


def _over_rc(test: str, unit: Unit, messages: int = 1) -> Row:
    return Row(f"UCX {test} over rc_v", SMALL, unit, ucx(test, is_ours=True), messages)


tag_lat = _over_rc("tag_lat", Unit.MICROSECONDS, 2)
tag_rate = _over_rc("tag_bw", Unit.MESSAGE_RATE)
put_rate = _over_rc("ucp_put_bw", Unit.MESSAGE_RATE)
fadd_lat = _over_rc("ucp_fadd", Unit.MICROSECONDS)

UCX = Group(
    "UCX over softfabric",
    rows=(tag_lat, send_lat, tag_rate, send_rate, put_rate, write_rate, fadd_lat, atomic_lat),
    targets=(
        Target(tag_lat, Bound.AT_MOST, 2, (send_lat,)),
        Target(tag_rate, Bound.AT_LEAST, 0.25, (send_rate,)),
        Target(put_rate, Bound.AT_LEAST, 0.25, (write_rate,)),
        Target(fadd_lat, Bound.AT_MOST, 2.5, (atomic_lat,)),
    ),
)

provider_lat = Row("fi_pingpong softfabric", SMALL, Unit.MICROSECONDS, fi_pingpong("softfabric", "rdm"), 2)
provider_bw = Row("fi_pingpong softfabric", LARGE, Unit.BANDWIDTH, fi_pingpong("softfabric", "rdm"), 2)
shm_bw = Row("fi_pingpong shm", LARGE, Unit.BANDWIDTH, fi_pingpong("shm", "rdm"), 2, is_ours=False)

PROVIDER = Group(
    "Provider",
    rows=(provider_lat, shm_lat, provider_bw, shm_bw),
    targets=(Target(provider_lat, Bound.AT_MOST, 1.0, (shm_lat,)), Target(provider_bw, Bound.AT_LEAST, 1.0, (shm_bw,))),
)

ping_pongs = {
    over: Row(f"MPI ping-pong over {over}", SMALL, Unit.MICROSECONDS, mpi(over, "latency"), 2, is_ours=over != "sm")
    for over in MPI_TRANSPORTS
    if over != "TCP"
}
streams = {
    over: Row(f"MPI stream over {over}", STREAMED, Unit.BANDWIDTH, mpi(over, "stream"), is_ours=over != "sm")
    for over in MPI_TRANSPORTS
    if over != "TCP"
}

MPI = Group(
    "Open MPI",
    rows=(*ping_pongs.values(), *streams.values()),
    targets=(
        *(Target(ping_pongs[over], Bound.AT_MOST, 2, (ping_pongs["softfabric"],)) for over in ("UCX", "verbs;ofi_rxm")),
        *(Target(row, Bound.AT_LEAST, 1.5, (streams["sm"],)) for row in streams.values() if row.is_ours),
    ),
)
