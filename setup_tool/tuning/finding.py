"""What `tune` found for one model."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..diagnose.graphs import Graph
from ..diagnose.measure import Measured
from ..messages import Reason
from .recordings import Recording


@dataclass(frozen=True, kw_only=True)
class Finding:
    recording: Recording
    reason: Reason
    is_settled: bool = True  # otherwise the model could not be measured this time, and an earlier setting stays
    runs: Sequence[Measured] = ()
    own: Measured | None = None
    harmless: Sequence[Measured] = ()  # the settings of its provider that are right, and as fast as its own
    winner: Measured | None = None  # that replaces it
    is_a_correction: bool = False  # its winner is there for its answers, fast or not
    graph: Graph | None = None
    before_ms: float | None = None
    after_ms: float | None = None
    calls_to_pay: int | None = None

    @property
    def provider(self) -> str:
        """Where it runs from now on."""
        return self.winner.provider.name if self.winner else self.recording.provider

    @property
    def outcome(self) -> Measured | None:
        return self.winner or self.own
