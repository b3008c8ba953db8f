"""Chooses which calls of a run are kept for comparing answers: its largest and smallest, and a draw of the rest."""

from __future__ import annotations

import math
import random

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Iterator

DRAWN_CALLS = 32
_BEYOND_ANY_POWER = 9999
_SIDE_INPUT = 8  # values. A smaller input is a parameter, such as a scale or a length


class Sample:
    """A call is kept for as long as it holds a place: one for each extreme, and a few that are drawn."""

    def __init__(self) -> None:
        self._extremes: dict[str, int] = {}
        self._holders: dict[str, Any] = {}  # by place
        self._seen = 0
        self._random = random.Random(0)  # not the module's own, whose numbers are the program's

    def extremes_of(self, sizes: dict[str, int], is_varied: bool) -> list[str]:
        """The places that this call takes for its sizes. Warming up on zeros does not hide the real calls' extremes."""
        places = []
        for name, size in sizes.items():
            for direction, measure in (("most", size), ("least", -size)):
                place = f"{direction} {name} {is_varied}"
                if measure > self._extremes.get(place, -math.inf):
                    self._extremes[place] = measure
                    places.append(place)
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
    largest = max(float(array.max()), -float(array.min()))
    return math.frexp(largest)[1] if math.isfinite(largest) else _BEYOND_ANY_POWER


def _arrays_in(value: Any) -> Iterator[Any]:
    from .guards import as_array  # with numpy, which the tool lacks when it imports this module to read a recording

    if hasattr(value, "values") and callable(value.values):
        value = list(value.values())
    if isinstance(value, (list, tuple)) and not all(isinstance(item, (int, float, str)) for item in value):
        for item in value:
            yield from _arrays_in(item)
    else:
        yield as_array(value)
