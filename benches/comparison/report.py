"""The results as Markdown."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from .model import Group, Row

# How much worse than the baseline a row may be.
TOLERANCE = 0.05


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def method(cpus: tuple[int, int], rounds: int, seconds: float) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, Linux {platform.release()}, CPUs {cpus[0]} and {cpus[1]}. "
        f"Medians of {rounds} interleaved rounds; each sample is the mean of a run of at least {seconds:g} s."
    )


def _beside_baseline(row: Row, figure: float, samples: Sequence[float]) -> tuple[str, ...]:
    baseline = median(samples)
    holds = figure >= baseline * (1 - TOLERANCE) if row.unit.more_is_better else figure <= baseline * (1 + TOLERANCE)
    return (
        row.name,
        f"{baseline:.3f} {row.unit.value}",
        f"{min(samples):.3f} to {max(samples):.3f}",
        f"{figure / baseline:.2f}",
        "yes" if holds else "**no**",
    )


def results(group: Group, samples: Mapping[Row, Sequence[float]], baseline: Mapping[Row, Sequence[float]]) -> str:
    medians = {row: median(samples[row]) for row in group.rows}
    figures = (
        (row.name, f"{medians[row]:.3f} {row.unit.value}", f"{min(samples[row]):.3f} to {max(samples[row]):.3f}")
        for row in group.rows
    )
    ratios = (
        (
            target.row.name,
            " + ".join(reference.name for reference in target.references) or f"1 {target.row.unit.value}",
            f"{target.ratio(medians):.2f}",
            f"{target.bound.value[0]} {target.limit:g}",
            "yes" if target.is_met(medians) else "**no**",
        )
        for target in group.targets
    )
    parts = [f"## {group.title}", _table(("work", "median", "range"), figures)]
    if group.targets:
        parts.append(_table(("work", "against", "ratio", "target", "met"), ratios))
    if baseline:
        head = ("work", "baseline's median", "range", "ratio to baseline", f"at most {TOLERANCE:.0%} worse")
        parts.append(_table(head, (_beside_baseline(row, medians[row], baseline[row]) for row in baseline)))
    return "\n\n".join(parts)
