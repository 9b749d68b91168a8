"""Takes the samples. Rounds interleave the rows, so that a drift of the machine touches all of them alike."""

import sys
from collections.abc import Sequence

from .launch import BenchError, Launcher
from .model import Placement, Row, Unit
from .probes import machine

Samples = dict[Placement, dict[Row, list[float]]]

# Aims past the minimum, so that a slightly faster run need not be repeated.
HEADROOM = 1.3
# How often a sample is taken before one of moving CPUs is accepted.
ATTEMPTS = 3
TRIPS = 200


def _trip_seconds(launcher: Launcher) -> float:
    return machine("placement")(launcher, TRIPS, 0)


def _sample(launcher: Launcher, row: Row, iterations: int, seconds: float) -> tuple[float, int, list[float]]:
    """Lengthens the run until it lasts `seconds`, and repeats it if the CPUs have moved.

    Returns the figure, the iterations that it took, and a cache line's trip just before and just after it.
    """
    attempts = 0
    after = _trip_seconds(launcher)
    while True:
        per_message = row.probe(launcher, iterations, row.size)
        before, after = after, _trip_seconds(launcher)
        per_iteration = per_message * row.messages_per_iteration + row.work_seconds
        if row.unit.is_timed and per_iteration * iterations < seconds:
            iterations = int(HEADROOM * seconds / per_iteration) + 1
            continue
        attempts += 1
        if Placement.of(before) is Placement.of(after) or attempts == ATTEMPTS:
            return row.unit.of(per_message, row.size), iterations, [before, after]


def take_samples(
    launcher: Launcher, baseline: Launcher | None, rows: Sequence[Row], rounds: int, seconds: float
) -> tuple[Samples, Samples]:
    """Returns the samples of every row, and the baseline's samples of those rows that measure softfabric."""
    samples: Samples = {}
    baseline_samples: Samples = {}
    iterations: dict[tuple[Row, str], int] = {}
    beyond_baseline: set[Row] = set()
    for number in range(1, rounds + 1):
        for row in rows:
            turns = [(row.name, launcher, samples)]
            # An idle program's share of a CPU is so near zero that a ratio of two would be noise.
            if baseline and row.is_ours and row.unit is not Unit.CPU_SHARE and row not in beyond_baseline:
                # The two take turns to go first, as a run can warm the machine for the next.
                turns.insert(number % 2, (f"{row.name} (baseline)", baseline, baseline_samples))
            for label, binary, figures in turns:
                first = iterations.get((row, label), row.first_iterations)
                try:
                    figure, iterations[row, label], trips = _sample(binary, row, first, seconds)
                except BenchError as error:
                    if binary is launcher:
                        raise
                    # An older build may lack what the row uses.
                    print(f"compare: {label} is left out: {error}", file=sys.stderr)
                    beyond_baseline.add(row)
                    continue
                before, after = map(Placement.of, trips)
                placement = before if before is after else Placement.MOVING
                figures.setdefault(placement, {}).setdefault(row, []).append(figure)
                where = f"{placement.value}, {trips[0] * 1e9:.0f} and {trips[1] * 1e9:.0f} ns"
                print(f"round {number} of {rounds}: {label}: {figure:.3f} {row.unit.value} ({where})", file=sys.stderr)
    return samples, baseline_samples
