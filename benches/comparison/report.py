"""The results as Markdown."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from .model import Group, Placement, Row, Target
from .sampling import Samples

# How much worse than the baseline a row may be.
TOLERANCE = 0.05


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def method(cpus: tuple[int, int], rounds: int, seconds: float) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, Linux {platform.release()}, CPUs {cpus[0]} and {cpus[1]}. "
        f"Medians of {rounds} interleaved rounds; each sample is the mean of a run of at least {seconds:g} s. "
        "The CPUs count as near or far by a cache line's trip just before and after each sample, "
        "and only samples of one placement are compared."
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


def _verdict(target: Target, medians: Mapping[Row, float]) -> tuple[str, ...]:
    is_measured = all(row in medians for row in (target.row, *target.references))
    return (
        target.row.name,
        " + ".join(reference.name for reference in target.references) or f"1 {target.row.unit.value}",
        f"{target.ratio(medians):.2f}" if is_measured else "",
        f"{target.bound.value[0]} {target.limit:g}",
        ("yes" if target.is_met(medians) else "**no**") if is_measured else "no sample",
    )


def _in_one_placement(
    group: Group, placement: Placement, samples: Mapping[Row, Sequence[float]], baseline: Mapping[Row, Sequence[float]]
) -> list[str]:
    medians = {row: median(samples[row]) for row in group.rows if row in samples}
    figures = (
        (
            row.name,
            f"{figure:.3f} {row.unit.value}",
            f"{min(samples[row]):.3f} to {max(samples[row]):.3f}",
            str(len(samples[row])),
        )
        for row, figure in medians.items()
    )
    parts = [f"### CPUs {placement.value}", _table(("work", "median", "range", "samples"), figures)]
    if verdicts := [_verdict(target, medians) for target in group.targets if target.is_set_for(placement)]:
        parts.append(_table(("work", "against", "ratio", "target", "met"), verdicts))
    changes = [_beside_baseline(row, figure, baseline[row]) for row, figure in medians.items() if row in baseline]
    if changes and placement is not Placement.MOVING:
        head = ("work", "baseline's median", "range", "ratio to baseline", f"at most {TOLERANCE:.0%} worse")
        parts.append(_table(head, changes))
    return parts


def results(group: Group, samples: Samples, baseline: Samples) -> str:
    parts = [f"## {group.title}"]
    for placement in Placement:
        if placement in samples:
            parts += _in_one_placement(group, placement, samples[placement], baseline.get(placement, {}))
    return "\n\n".join(parts)
