"""Plots the table of sizes with gnuplot."""

import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from . import sizes
from .model import Row, Unit
from .sampling import Samples

Curve = list[tuple[int, float]]

STYLE = """
set terminal svg size 720,380 font "sans-serif,13" background "white"
set logscale x 2
set logscale y
set xrange [8:8388608]
set xtics ("8 B" 8, "128 B" 128, "2 KiB" 2048, "32 KiB" 32768, "512 KiB" 524288, "8 MiB" 8388608)
set xlabel "message size"
set grid
set key top left
"""


def _draw(file: Path, label: str, curves: Mapping[str, Curve]) -> None:
    plots = ", ".join(f'"-" with lines linewidth 2 title "{title}" noenhanced' for title in curves)
    data = "".join("".join(f"{size} {figure}\n" for size, figure in curve) + "e\n" for curve in curves.values())
    script = f'{STYLE}set ylabel "{label}"\nplot {plots}\n{data}'
    file.write_bytes(subprocess.run(["gnuplot"], input=script.encode(), stdout=subprocess.PIPE, check=True).stdout)


def draw(directory: Path, by_placement: Samples) -> None:
    """Draws the placement that has samples of the most rows."""
    samples = max(by_placement.values(), key=len)

    def curve(rows: Iterable[Row]) -> Curve:
        return [(row.size, median(samples[row])) for row in rows if row in samples]

    def beside_ucx(pairs: Sequence[tuple[Row, Row]]) -> dict[str, Curve]:
        return {"softfabric": curve(ours for ours, _ in pairs), "UCX": curve(theirs for _, theirs in pairs)}

    ping_pong = curve(sizes.ping_pongs)
    rates = [(size, Unit.BANDWIDTH.of(microseconds * 1e-6, size)) for size, microseconds in ping_pong]
    _draw(directory / "latency.svg", "µs, one way", {**beside_ucx(sizes.latencies), "libfabric shm": ping_pong})
    _draw(directory / "bandwidth.svg", "GB/s", {**beside_ucx(sizes.bandwidths), "libfabric shm, ping-pong": rates})
