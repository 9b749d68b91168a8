"""Takes the samples. Rounds interleave the rows, so that a drift of the machine touches all of them alike."""

import sys
from collections.abc import Sequence

from .launch import Launcher
from .model import Row, Unit

# Aims past the minimum, so that a slightly faster run need not be repeated.
HEADROOM = 1.3


def _sample(launcher: Launcher, row: Row, iterations: int, seconds: float) -> tuple[float, int]:
    """Lengthens the run until its timed part lasts `seconds`. Returns the figure and the iterations that it took."""
    while True:
        per_message = row.probe(launcher, iterations, row.size)
        per_iteration = per_message * row.messages_per_iteration
        if row.unit is Unit.KIBIBYTES or per_iteration * iterations >= seconds:
            return row.unit.of(per_message, row.size), iterations
        iterations = int(HEADROOM * seconds / per_iteration) + 1


def take_samples(launcher: Launcher, rows: Sequence[Row], rounds: int, seconds: float) -> dict[Row, list[float]]:
    iterations = {row: row.first_iterations for row in rows}
    samples: dict[Row, list[float]] = {row: [] for row in rows}
    for number in range(1, rounds + 1):
        for row in rows:
            figure, iterations[row] = _sample(launcher, row, iterations[row], seconds)
            samples[row].append(figure)
            print(f"round {number} of {rounds}: {row.name}: {figure:.3f} {row.unit.value}", file=sys.stderr)
    return samples
