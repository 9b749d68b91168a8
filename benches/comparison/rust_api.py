"""The safe Rust API beside the C one, as perftest uses it."""

from .launch import BenchError, Launcher, free_port
from .model import Bound, Group, Probe, Row, Target, Unit
from .probes import perftest

SMALL = 8
LARGE = 1 << 20


def _probe(kind: str) -> Probe:
    def probe(launcher: Launcher, iterations: int, size: int) -> float:
        program = launcher.softfabric.parent / "examples/speed"
        if not program.is_file():
            raise BenchError(f"{program} is missing: cargo build --release --bins --example speed")
        port = free_port()
        command = [*launcher.under_softfabric(), str(program), kind, *map(str, (iterations, size, port))]
        return float(launcher.pair(command, [*command, launcher.hosts.server_address], port).split()[-1])

    return probe


def _beside_c(kind: str, program: str, size: int, unit: Unit) -> tuple[Row, Row]:
    messages = 2 if kind == "latency" else 1
    rust = Row(f"Rust API {kind}", size, unit, _probe(kind), messages)
    return rust, Row(f"C {program}", size, unit, perftest(program), messages)


latency = _beside_c("latency", "ib_send_lat", SMALL, Unit.MICROSECONDS)
rate = _beside_c("stream", "ib_send_bw", SMALL, Unit.MESSAGE_RATE)
bandwidth = _beside_c("stream", "ib_send_bw", LARGE, Unit.BANDWIDTH)

GROUP = Group(
    "Rust API",
    rows=(*latency, *rate, *bandwidth),
    targets=(
        Target(latency[0], Bound.AT_MOST, 1.1, (latency[1],)),
        *(Target(rust, Bound.AT_LEAST, 0.9, (c,)) for rust, c in (rate, bandwidth)),
    ),
)
