"""Verbs between two processes of one host."""

from .model import Bound, Group, Row, Target, Unit
from .probes import fi_pingpong, machine, perftest, ucx

SMALL = 8
LARGE = 1 << 20

send_lat = Row("ib_send_lat", SMALL, Unit.MICROSECONDS, perftest("ib_send_lat"), 2)
tag_lat = Row("UCX tag_lat", SMALL, Unit.MICROSECONDS, ucx("tag_lat"), 2)
shm_lat = Row("fi_pingpong shm", SMALL, Unit.MICROSECONDS, fi_pingpong("shm", "rdm"), 2)

send_rate = Row("ib_send_bw", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw"))
tag_rate = Row("UCX tag_bw", SMALL, Unit.MESSAGE_RATE, ucx("tag_bw"))

write_lat = Row("ib_write_lat", SMALL, Unit.MICROSECONDS, perftest("ib_write_lat"), 2)
read_lat = Row("ib_read_lat", SMALL, Unit.MICROSECONDS, perftest("ib_read_lat"))
writev_lat = Row("process_vm_writev", SMALL, Unit.MICROSECONDS, machine("process_vm_writev"))
cache_line = Row("cache line, one way", SMALL, Unit.MICROSECONDS, machine("cache-line"), 2)

mapped_lat = Row("ib_write_lat --mmap", SMALL, Unit.MICROSECONDS, perftest("ib_write_lat", shared_mapping=True), 2)
put_lat = Row("UCX ucp_put_lat", SMALL, Unit.MICROSECONDS, ucx("ucp_put_lat"), 2)

bulk = [Row(name, LARGE, Unit.BANDWIDTH, perftest(name)) for name in ("ib_write_bw", "ib_read_bw", "ib_send_bw")]
tag_bw = Row("UCX tag_bw", LARGE, Unit.BANDWIDTH, ucx("tag_bw"))
writev_bw = Row("process_vm_writev", LARGE, Unit.BANDWIDTH, machine("process_vm_writev"))
memcpy_bw = Row("memcpy", LARGE, Unit.BANDWIDTH, machine("memcpy"))

provider_lat = Row("fi_pingpong softfabric", SMALL, Unit.MICROSECONDS, fi_pingpong("softfabric", "rdm"), 2)
provider_bw = Row("fi_pingpong softfabric", LARGE, Unit.BANDWIDTH, fi_pingpong("softfabric", "rdm"), 2)
shm_bw = Row("fi_pingpong shm", LARGE, Unit.BANDWIDTH, fi_pingpong("shm", "rdm"), 2)

GROUP = Group(
    "One host",
    rows=(
        *(send_lat, tag_lat, shm_lat),
        *(send_rate, tag_rate),
        *(write_lat, read_lat, writev_lat, cache_line),
        *(mapped_lat, put_lat),
        *(*bulk, tag_bw, writev_bw, memcpy_bw),
        *(provider_lat, provider_bw, shm_bw),
    ),
    targets=(
        Target(send_lat, Bound.AT_MOST, 1.0, (tag_lat,)),
        Target(send_lat, Bound.BELOW, 1.0, (shm_lat,)),
        Target(send_rate, Bound.AT_LEAST, 1.2, (tag_rate,)),
        *(Target(row, Bound.AT_MOST, 1.25, (writev_lat, cache_line)) for row in (write_lat, read_lat)),
        Target(mapped_lat, Bound.AT_MOST, 1.3, (put_lat,)),
        *(Target(row, Bound.AT_LEAST, 0.9, (writev_bw,)) for row in bulk),
        *(Target(row, Bound.ABOVE, 1.0, (tag_bw,)) for row in bulk),
        Target(provider_lat, Bound.BELOW, 1.0, (shm_lat,)),
        Target(provider_bw, Bound.AT_LEAST, 1.0, (shm_bw,)),
    ),
)
