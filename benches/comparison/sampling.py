"""Takes the samples. Rounds interleave the rows, so that a drift of the machine touches all of them alike."""

import sys
from collections.abc import Sequence

from .launch import BenchError, Launcher
from .model import Row, Unit

Samples = dict[Row, list[float]]

# Aims past the minimum, so that a slightly faster run need not be repeated.
HEADROOM = 1.3


def _sample(launcher: Launcher, row: Row, iterations: int, seconds: float) -> tuple[float, int]:
    """Lengthens the run until its timed part lasts `seconds`. Returns the figure and the iterations that it took."""
    while True:
        per_message = row.probe(launcher, iterations, row.size)
        per_iteration = per_message * row.messages_per_iteration
        if not row.unit.is_timed or per_iteration * iterations >= seconds:
            return row.unit.of(per_message, row.size), iterations
        iterations = int(HEADROOM * seconds / per_iteration) + 1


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
                    figure, iterations[row, label] = _sample(binary, row, first, seconds)
                except BenchError as error:
                    if binary is launcher:
                        raise
                    # An older build may lack what the row uses.
                    print(f"compare: {label} is left out: {error}", file=sys.stderr)
                    beyond_baseline.add(row)
                    continue
                figures.setdefault(row, []).append(figure)
                print(f"round {number} of {rounds}: {label}: {figure:.3f} {row.unit.value}", file=sys.stderr)
    return samples, baseline_samples
