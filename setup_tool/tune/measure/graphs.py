"""What is known of a model's graph, and of its rewritten copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...messages import Reason
from ...providers import Provider


@dataclass(frozen=True)
class Graph:
    """The reply of `user_python/graphs/child.py`; or nothing but the `error`, whose message can follow "since"."""

    error: Reason | None = None
    operators: Sequence[str] = ()
    partial_operators: Sequence[str] = ()  # that could make NaN or infinity of finite values
    is_random: bool = False
    is_seeded: bool = False  # by an attribute
    unguarded: Sequence[str] = ()  # the operators whose indices cannot be watched
    ranges: Mapping[str, list[int]] = field(default_factory=dict)
    lookups: Sequence[Mapping[str, Any]] = ()
    divisors: Sequence[str] = ()
    copy: str | None = None  # of the model: nudged, or with fixed numbers if it draws random ones

    def guards_on(self, provider: Provider) -> dict[str, Any]:
        """As an entry of `tuned.json` has them."""
        guards = {"ranges": self.ranges, "lookups": self.lookups, "divisors": self.divisors}
        if provider.is_cpu or not (provider.needs_ordinary_inputs or any(guards.values())):
            return {}
        return {**guards, "ordinary": provider.needs_ordinary_inputs}


@dataclass(frozen=True)
class Copy:
    """A rewritten copy of a model, if any of the rewrites changed it."""

    rewrites: Sequence[str] = ()
    file: str = ""
    sha256: str = ""
    to_compare: str = ""  # the same, with fixed numbers if it draws random ones
    error: Reason | None = None
