"""Verbs between two processes of one host."""

from .model import Bound, Group, Row, Target, Unit
from .probes import fi_pingpong, machine, on_one_cpu, perftest, rstream, ucx

SMALL = 8
LARGE = 1 << 20

send_lat = Row("ib_send_lat", SMALL, Unit.MICROSECONDS, perftest("ib_send_lat"), 2)
shm_lat = Row("fi_pingpong shm", SMALL, Unit.MICROSECONDS, fi_pingpong("shm", "rdm"), 2, is_ours=False)

send_rate = Row("ib_send_bw", SMALL, Unit.MESSAGE_RATE, perftest("ib_send_bw"))
tag_rate = Row("UCX tag_bw", SMALL, Unit.MESSAGE_RATE, ucx("tag_bw"), is_ours=False)

write_rate = Row("ib_write_bw", SMALL, Unit.MESSAGE_RATE, perftest("ib_write_bw"))
put_rate = Row("UCX ucp_put_bw", SMALL, Unit.MESSAGE_RATE, ucx("ucp_put_bw"), is_ours=False)

# Each message may take a whole time slice, so the first run is short.
one_cpu_lat = Row("ib_send_lat on one CPU", SMALL, Unit.MICROSECONDS, on_one_cpu(perftest("ib_send_lat")), 2, 20)
one_cpu_tag_lat = Row(
    "UCX tag_lat on one CPU", SMALL, Unit.MICROSECONDS, on_one_cpu(ucx("tag_lat")), 2, 20, is_ours=False
)

write_lat = Row("ib_write_lat", SMALL, Unit.MICROSECONDS, perftest("ib_write_lat"), 2)
read_lat = Row("ib_read_lat", SMALL, Unit.MICROSECONDS, perftest("ib_read_lat"))
atomic_lat = Row("ib_atomic_lat", SMALL, Unit.MICROSECONDS, perftest("ib_atomic_lat"))
writev_lat = Row("process_vm_writev", SMALL, Unit.MICROSECONDS, machine("process_vm_writev"), is_ours=False)
cache_line = Row("cache line, one way", SMALL, Unit.MICROSECONDS, machine("cache-line"), 2, is_ours=False)

mapped_lat = Row(
    "ib_write_lat on a sealed memfd", SMALL, Unit.MICROSECONDS, perftest("ib_write_lat", shared_mapping=True), 2
)
put_lat = Row("UCX ucp_put_lat", SMALL, Unit.MICROSECONDS, ucx("ucp_put_lat"), 2, is_ours=False)

bulk = [Row(name, LARGE, Unit.BANDWIDTH, perftest(name)) for name in ("ib_write_bw", "ib_read_bw", "ib_send_bw")]
writev_bw = Row("process_vm_writev", LARGE, Unit.BANDWIDTH, machine("process_vm_writev"), is_ours=False)
memcpy_bw = Row("memcpy", LARGE, Unit.BANDWIDTH, machine("memcpy"), is_ours=False)

rsocket_lat = Row("rstream", 64, Unit.MICROSECONDS, rstream(), 2)
tcp_lat = Row("rstream over TCP", 64, Unit.MICROSECONDS, rstream(over_tcp=True), 2, is_ours=False)
rsocket_bw = Row("rstream", 64 << 10, Unit.BANDWIDTH, rstream(streams=True), 2)
tcp_bw = Row("rstream over TCP", 64 << 10, Unit.BANDWIDTH, rstream(over_tcp=True, streams=True), 2, is_ours=False)

GROUP = Group(
    "One host",
    rows=(
        *(send_lat, shm_lat),
        *(one_cpu_lat, one_cpu_tag_lat),
        *(send_rate, write_rate, tag_rate, put_rate),
        *(write_lat, read_lat, atomic_lat, writev_lat, cache_line),
        *(mapped_lat, put_lat),
        *(*bulk, writev_bw, memcpy_bw),
        *(rsocket_lat, tcp_lat, rsocket_bw, tcp_bw),
    ),
    targets=(
        Target(send_lat, Bound.BELOW, 1.0, (shm_lat,)),
        Target(send_rate, Bound.AT_LEAST, 1.2, (tag_rate,)),
        *(Target(row, Bound.AT_MOST, 1.25, (writev_lat, cache_line)) for row in (write_lat, read_lat)),
        *(Target(row, Bound.AT_MOST, 3.0, (send_lat,)) for row in (read_lat, atomic_lat)),
        Target(write_rate, Bound.AT_LEAST, 1.0, (tag_rate,)),
        Target(one_cpu_lat, Bound.AT_MOST, 20),
        Target(mapped_lat, Bound.AT_MOST, 1.3, (put_lat,)),
        *(Target(row, Bound.AT_LEAST, 0.9, (writev_bw,)) for row in bulk),
        Target(rsocket_lat, Bound.AT_MOST, 0.25, (tcp_lat,)),
        Target(rsocket_bw, Bound.AT_LEAST, 1.5, (tcp_bw,)),
    ),
)
