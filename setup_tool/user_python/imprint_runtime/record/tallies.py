"""What one process has counted of one way of using a model, and which of its calls it keeps. `tune` adds these up.

The file is written as the program goes, since a worker is often killed. It is overwritten in place, which a full disk
allows.
"""

from __future__ import annotations

import json
import math
import os
import random
import time
from collections import Counter, deque
from typing import Any, Iterable, Iterator, Mapping

from ..interruptions import ignoring

SUFFIX = ".tally"
_MOST_SHAPES = 10_000
_LATEST = 64
_FINEST_TICK, _MOST_TICKS = 2**-12, 256
FLAGS = ("left_alone", "bound", "lacks_extremes", "has_forked", "has_begun")
DRAWN_CALLS = 32
_BEYOND_ANY_POWER = 9999
_SMALL_ARRAY = 4096  # values
_SIDE_INPUT = 8  # values. A smaller input is a parameter, such as a scale or a length


class Tally:
    def __init__(self, folder: str, use: dict[str, Any]) -> None:
        self.use = use
        self.counts = dict.fromkeys(("sessions", "replacements", "first_calls", "later_calls", "new_shapes"), 0)
        self.counts["untuned_calls"] = 0
        self.seconds = dict.fromkeys(("sessions", "first_calls", "later_calls", "recording", "pauses", "idle"), 0.0)
        self.left_alone: str | None = None  # why the model must keep its providers
        self.bound: str | None = None  # that kept a call from being copied
        self.lacks_extremes = False  # for that, its largest or its smallest call is missing
        self.has_forked = False  # its process, since the model was loaded; or a parent, since it loaded any
        self.has_begun = False  # a call
        self.sample = Sample()
        self.sessions_alive = 0
        self.calls_by_size: Counter[int] = Counter()  # by `size_class`
        self.unspanned = 0.0  # the seconds of the calls that were only counted, since the latest span
        self.workers = 1  # that its process was one of
        self.follows: set[str] = set()  # the uses whose sessions it has taken turns with
        self._tick_seconds = _FINEST_TICK
        self._ticks: list[int] = []  # of the machine's clock, once for each call that was under way then
        self._path = os.path.join(folder, os.urandom(8).hex() + SUFFIX)
        self._shapes: set[int] = set()
        self._latest: deque[bool] = deque(maxlen=_LATEST)  # whether each later call had a new shape
        self.changes, self.written, self._length = 0, 0.0, 0

    @property
    def flags(self) -> dict[str, Any]:
        """A change to one of these is written at once."""
        return {name: getattr(self, name) for name in FLAGS}

    def leave_alone(self, why: str | None) -> None:
        self.left_alone = self.left_alone or why

    def add_session(self, seconds: float) -> None:
        if self.sessions_alive < self.counts["sessions"] - self.counts["replacements"]:
            self.counts["replacements"] += 1  # of one that the program has dropped
        self.sessions_alive += 1
        self.counts["sessions"] += 1
        self.seconds["sessions"] += seconds

    def add_call(self, seconds: float, shapes: int, is_first: bool) -> bool:
        """Returns whether the shapes are new."""
        is_new = shapes not in self._shapes
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(shapes)
        kind = "first_calls" if is_first else "later_calls"
        self.counts[kind] += 1
        self.seconds[kind] += seconds
        if not is_first:
            self.counts["new_shapes"] += is_new
            self._latest.append(is_new)
        return is_new

    def add_span(self, started: float, seconds: float) -> None:
        """Every process samples the same instants, which shows the calls that overlapped. A long run has fewer."""
        started, seconds, self.unspanned = started - self.unspanned, seconds + self.unspanned, 0.0
        while len(self._ticks) + seconds / self._tick_seconds > _MOST_TICKS:
            self._tick_seconds *= 2
            self._ticks = [tick // 2 for tick in self._ticks if tick % 2 == 0]
        first, last = (math.ceil(at / self._tick_seconds) for at in (started, started + seconds))
        self._ticks += range(first, last)

    def write(self) -> None:
        self.written = time.monotonic()
        latest = list(self._latest)[len(self._latest) // 2 :]  # early on, every shape is new
        content = {
            **self.use,
            "counts": self.counts,
            "seconds": self.seconds,
            "latest": {"calls": len(latest), "new_shapes": sum(latest)},
            "process": os.getpid(),
            "workers": self.workers,
            "calls_by_size": self.calls_by_size,
            "follows": sorted(self.follows),
            "tick_seconds": self._tick_seconds,
            "ticks": self._ticks,
            **self.flags,
        }
        data = json.dumps(content).encode().ljust(self._length)
        self._length = len(data)
        with ignoring(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
            file.write(data)


class Sample:
    """A call is kept for as long as it holds a place: one for each extreme, and a few that are drawn."""

    def __init__(self) -> None:
        self._extremes: dict[str, int] = {}
        self._holders: dict[str, Any] = {}  # by place
        self._seen = 0
        self._random = random.Random(0)  # not the module's own, whose numbers are the program's

    def extremes_of(self, sizes: dict[str, int], is_varied: bool) -> list[str]:
        """The places that this call takes for its sizes. Warming up on zeros does not hide the real calls' extremes."""
        places = self.places_for(sizes, is_varied)
        self._extremes.update(places)
        return list(places)

    def places_for(self, sizes: dict[str, int], is_varied: bool) -> dict[str, int]:
        places = {}
        for name, size in sizes.items():
            for direction, measure in (("most", size), ("least", -size)):
                place = f"{direction} {name} {is_varied}"
                if measure > self._extremes.get(place, -math.inf):
                    places[place] = measure
        return places

    def draw(self) -> list[str]:
        """The place that one more varied call takes, if any. Each of the run's has the same chance to hold one."""
        self._seen += 1
        number = self._seen - 1 if self._seen <= DRAWN_CALLS else self._random.randrange(self._seen)
        return [f"drawn {number}"] if number < DRAWN_CALLS else []

    def give(self, places: Iterable[str], holder: Any) -> list[Any]:
        """Returns the holders that have lost their last place."""
        earlier = self.holders
        self._holders.update(dict.fromkeys(places, holder))
        return [each for each in earlier if each not in self._holders.values()]

    @property
    def holders(self) -> list[Any]:
        return list({id(holder): holder for holder in self._holders.values()}.values())


def sizes_of(feeds: Any) -> dict[str, int]:
    """The length of each axis of each input, how large its values are, and how many they are in all."""
    sizes = {"all": 0}
    for name, value in feeds.items():
        for array in _arrays_in(value):
            sizes["all"] += array.size
            if array.size and array.dtype.kind in "fiub":
                sizes[f"{name} values"] = _size_of_values(array)
            for axis, length in enumerate(array.shape):
                sizes[f"{name} {axis}"] = max(length, sizes.get(f"{name} {axis}", 0))
    return sizes


def outline_of(feeds: Any) -> tuple[Any, ...]:
    """Calls with one outline have the same sizes. For arrays of numbers it takes a fifth of their time."""
    outline = []
    for name, value in feeds.items():
        if type(value).__name__ != "ndarray" or not value.size or value.dtype.kind not in "fiub":
            return tuple(sizes_of(feeds).items())
        outline.append((name, value.shape, _size_of_values(value)))
    return tuple(outline)


def size_class(sizes: Mapping[str, int]) -> int:
    """Calls of one class have about as many values, within a factor of two."""
    return sizes.get("all", 0).bit_length()


def is_varied(feeds: Any) -> bool:
    """Whether a call can prove anything. On empty or constant inputs, a wrong kernel often gives right answers."""
    arrays = list(_arrays_in(list(feeds.values())))
    largest = max((array.size for array in arrays), default=0)
    for array in arrays:
        if array.size == largest == 1:
            if array.item():
                return True
        elif array.size >= min(largest, _SIDE_INPUT) and array.size and (array != array.flat[0]).any():
            return True
    return False


def _size_of_values(array: Any) -> int:
    """A switch's own value, and else a power of two, so that few calls differ in it."""
    if array.size == 1 and array.dtype.kind != "f":
        return int(array.item())
    if array.size <= _SMALL_ARRAY:  # where `max` takes longer to start than `argmax`, which may copy, to finish
        largest = max(float(array.item(array.argmax())), -float(array.item(array.argmin())))
    else:
        largest = max(float(array.max()), -float(array.min()))
    return math.frexp(largest)[1] if math.isfinite(largest) else _BEYOND_ANY_POWER


def _arrays_in(value: Any) -> Iterator[Any]:
    from ..tuned.guarded_session import as_array

    if hasattr(value, "values") and callable(value.values):
        value = list(value.values())
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float, str)):
        for item in value:
            yield from _arrays_in(item)
    else:
        yield as_array(value)
