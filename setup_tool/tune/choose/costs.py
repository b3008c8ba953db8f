"""What the recorded run would cost with a measured setting. Pure. Times are in milliseconds.

A process starts a provider once, for all its models, so those that move to it share that cost. One that the program
names is started in any case, to learn what its sessions would tell the program.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mean

from ...user_python.imprint_runtime.names import CPU
from ..measure.bench import Measured
from ..record.recordings import Recording

Shares = Mapping[str, float]  # by provider


@dataclass(frozen=True)
class Costs:
    recording: Recording
    replayed: int  # how many of its timed calls
    is_long_running: bool
    start_shares: Shares = field(default_factory=dict)  # of any other provider, the model pays the whole start

    def of(self, run: Measured) -> float | None:
        """The figure that decides."""
        if not run.ms:
            return None
        later_calls = self.recording.counts["later_calls"]
        if not self.is_long_running:
            return self._starting(run) + later_calls * self.later_call(run)
        if not self.recording.replaces_sessions:
            return self.later_call(run)
        replacements = self.recording.counts["replacements"]
        total = replacements * self._another_session(run) + later_calls * self.later_call(run)
        return total / (replacements + later_calls)

    def as_recorded(self) -> float:
        """The same figure for the program's own setting, as the program itself ran."""
        if self.is_long_running and not self.recording.replaces_sessions:
            return self.recording.seconds_for_a_later_call * 1000
        if self.is_long_running:
            return self.recording.total_seconds * 1000 / max(1, self.recording.calls_in_this_way)
        return self.recording.total_seconds * 1000

    def later_call(self, run: Measured) -> float:
        """New shapes are slow on some providers, and a short replay has more of them than a long run."""
        known, new = run.ms or 0, run.changing_ms or 0
        replayed = self.recording.timed[1 : self.replayed]
        new_in_replay = sum(call.is_new for call in replayed) / max(1, len(replayed))
        weight = min(1.0, self._share_of_new_shapes() / new_in_replay) if new_in_replay else 0
        return (known + weight * max(0.0, new - known)) * self._scale()

    def calls_to_pay(self, own: Measured, rival: Measured) -> int | None:
        """From how many calls in a run the rival's quicker calls make up for its slower start. None if never."""
        saving = self.later_call(own) - self.later_call(rival)
        if saving <= 0:
            return None
        extra = self._starting(rival) - self._starting(own)
        return self.recording.counts["first_calls"] + max(0, math.ceil(extra / saving))

    def _starting(self, run: Measured) -> float:
        """All but the later calls: each process starts the provider, and each session loads and makes a first call."""
        processes, sessions = self.recording.processes, self.recording.counts["sessions"]
        in_each_process = run.start_ms * self.start_shares.get(run.provider.name, 1) + run.load_ms + run.first_pass[0]
        return processes * in_each_process + max(0, sessions - processes) * self._another_session(run)

    def _another_session(self, run: Measured) -> float:
        return run.again_ms or run.load_ms + run.first_pass[0]

    def _share_of_new_shapes(self) -> float:
        counts = self.recording.counts
        if self.is_long_running:
            return self.recording.latest_new_share
        return counts["new_shapes"] / max(1, counts["later_calls"])

    def _scale(self) -> float:
        """How much more work a usual call is than a replayed one. Only the CPU's times are free of warming up."""
        replayed = [call.seconds for call in self.recording.timed[1 : self.replayed]]
        if self.recording.provider != CPU or not any(replayed) or not self.recording.counts["later_calls"]:
            return 1.0
        return self.recording.seconds_for_a_later_call / mean(replayed)


def lowest_shares(providers: Collection[str], own: Sequence[str]) -> Shares:
    """`own` has each model's provider in the program as it is."""
    return {provider: 0 if provider in own else 1 / len(own) for provider in providers}


def settled(shares: Shares, choose: Callable[[Shares], Sequence[str]]) -> Shares:
    """Raises the shares until they fit the providers that `choose` picks for the models at those shares."""
    while True:
        chosen, corrected = choose(shares), dict(shares)
        for provider, share in shares.items():
            if share:
                corrected[provider] = max(share, 1 / max(1, chosen.count(provider)))
        if corrected == shares:
            return shares
        shares = corrected
