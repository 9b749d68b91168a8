"""What is measured, and what it is held against."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

from .launch import Launcher


class Unit(Enum):
    MICROSECONDS = "µs"
    SECONDS = "s"
    MESSAGE_RATE = "M messages/s"
    BANDWIDTH = "GB/s"
    # The probe of such a row returns bytes, not seconds.
    KIBIBYTES = "KiB"
    # The probe of such a row returns CPU seconds for each second.
    CPU_SHARE = "% of a CPU"

    @property
    def is_timed(self) -> bool:
        return self not in (Unit.KIBIBYTES, Unit.CPU_SHARE)

    @property
    def more_is_better(self) -> bool:
        return self in (Unit.MESSAGE_RATE, Unit.BANDWIDTH)

    def of(self, seconds: float, size: int) -> float:
        """The figure for messages of `size` bytes that take `seconds` each."""
        match self:
            case Unit.MICROSECONDS:
                return seconds * 1e6
            case Unit.SECONDS:
                return seconds
            case Unit.MESSAGE_RATE:
                return 1e-6 / seconds
            case Unit.BANDWIDTH:
                return size * 1e-9 / seconds
            case Unit.KIBIBYTES:
                return seconds / 1024
            case Unit.CPU_SHARE:
                return seconds * 100


class Placement(Enum):
    """How far apart the two CPUs are. The host of a virtual machine may change that at any time."""

    NEAR = "near"
    FAR = "far"
    # The placement changed during the sample, which is therefore compared with no other.
    MOVING = "moving"

    @staticmethod
    def of(trip_seconds: float) -> "Placement":
        """A cache line's trip takes about 55 ns between cores that share a cache, and about 250 ns between others."""
        return Placement.NEAR if trip_seconds < 120e-9 else Placement.FAR


# Runs that many iterations with messages of that size, and returns the seconds that one message took.
Probe = Callable[[Launcher, int, int], float]


@dataclass(frozen=True)
class Row:
    program: str
    size: int
    unit: Unit
    probe: Probe
    # A ping-pong reports half of each iteration.
    messages_per_iteration: int = 1
    # Where the search for a long enough run starts.
    first_iterations: int = 1000
    # False for a peer or a limit of the machine, which a baseline does not repeat.
    is_ours: bool = True
    # What each iteration spends on something that the figure leaves out.
    work_seconds: float = 0

    @property
    def name(self) -> str:
        for shift, unit in ((20, "MiB"), (10, "KiB"), (0, "B")):
            if self.size >> shift:
                return f"{self.program}, {self.size >> shift} {unit}"
        return self.program


class Bound(Enum):
    AT_MOST = ("at most", operator.le)
    BELOW = ("below", operator.lt)
    AT_LEAST = ("at least", operator.ge)


@dataclass(frozen=True)
class Target:
    """The ratio of `row` to the sum of `references` must keep to `bound` and `limit`. With none, `row` must."""

    row: Row
    bound: Bound
    limit: float
    references: tuple[Row, ...] = ()
    # The one placement for which the target is set, if it is not for both.
    placement: Placement | None = None

    def is_set_for(self, placement: Placement) -> bool:
        return placement is not Placement.MOVING and self.placement in (None, placement)

    def ratio(self, figures: Mapping[Row, float]) -> float:
        return figures[self.row] / (sum(figures[reference] for reference in self.references) if self.references else 1)

    def is_met(self, figures: Mapping[Row, float]) -> bool:
        return bool(self.bound.value[1](self.ratio(figures), self.limit))


@dataclass(frozen=True)
class Group:
    title: str
    rows: tuple[Row, ...]
    targets: tuple[Target, ...]

    def only(self, words: list[str]) -> "Group":
        """The rows whose name holds one of `words`, with the rows that their targets refer to. A title picks all."""
        chosen = {row for row in self.rows if any(word in row.name or word == self.title for word in words)}
        targets = tuple(target for target in self.targets if target.row in chosen)
        chosen.update(reference for target in targets for reference in target.references)
        return Group(self.title, tuple(row for row in self.rows if row in chosen), targets)
