"""Whether a setting's answers are the CPU's, by one rule for every model. Pure.

An output is right if it is within 0.1% of the CPU's, or within twice the CPU's distance from itself. That holds for
the largest error, as a share of the largest value, and for the root mean square, of each quantity in it. Shapes, whole
numbers, strings and the places of NaN and infinity are equal wherever the CPU's own are.

The CPU's distance from itself is the worst over all calls, with graph optimisations off and with each weight moved by
one unit in its last place. It is measured only if an answer is not within 0.1%. Random operators give the same fixed
numbers on both sides. Nothing is proven by inputs that are empty or constant, by an output that is always empty, zero
or NaN, or by one that differs between two runs on the CPU or that rounding changes wholly.

Each comparison is one output of one call, asked for or not, as `user_python/measure/outputs.py` measures it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ...documents.reports import Output
from .bench import Fault, Measured

Comparison = Mapping[str, Any]

_CLOSE = 0.001
_TIMES_THE_CPUS_OWN = 2
_RARE_LEAP = 4  # times the upper quartile of the calls' distances. A larger one counts only for its own call
_GROSS = 0.1
_REPEATED = 1e-4  # between two runs of one session, whose threads can add in another order
_MEASURES = ("largest error", "root mean square error")


class Rounding:
    """How far the CPU is from itself in one output: with graph optimisations off, or with its weights nudged."""

    def __init__(self, comparisons: Iterable[Comparison] = (), varied: Collection[int] = ()) -> None:
        self.places: dict[int, set[int]] = defaultdict(set)  # by call: where its whole numbers or its NaN differ
        self.unlisted: dict[int, int] = {}  # by call: in how many places, if those are too many to list
        self.other_shapes: set[int] = set()  # calls
        self._shares: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)  # by quantity and measure, and call
        for each in comparisons:
            call = each["call"]
            self.places[call].update(each["unequal"])
            if each["unequal_count"] > len(each["unequal"]):
                self.unlisted[call] = max(each["unequal_count"], self.unlisted.get(call, 0))
            if not each["has_its_shape"]:
                self.other_shapes.add(call)
            for quantity, shares in each["shares"].items():
                for measure, share in enumerate(shares):
                    by_call = self._shares[quantity, measure]
                    by_call[call] = max(share, by_call.get(call, 0))
        self._usual = {key: _usual_worst(by_call, varied) for key, by_call in self._shares.items()}

    def allowed(self, quantity: str, measure: int, call: int) -> float:
        distance = max(self._usual.get((quantity, measure), 0), self._shares[quantity, measure].get(call, 0))
        return max(_CLOSE, _TIMES_THE_CPUS_OWN * distance)

    def can_judge(self, comparison: Comparison) -> bool:
        """Where the CPU hardly agrees with itself, only a far worse answer, or a close one, says anything."""
        call = comparison["call"]
        if call in self.other_shapes:
            return False
        if call in self.unlisted:
            return bool(comparison["unequal_count"] > _TIMES_THE_CPUS_OWN * self.unlisted[call])
        return self.allowed("all", 1, call) < 1 or not _faults_in([comparison], Rounding())


def _usual_worst(by_call: Mapping[int, float], varied: Collection[int]) -> float:
    """Rounding strikes each call by chance, so one call's distance counts for all; but not a leap, as at a tie."""
    shares = sorted(share for call, share in by_call.items() if call in varied) or [0]
    upper_quartile = shares[(len(shares) - 1) * 3 // 4]
    return min(shares[-1], _RARE_LEAP * upper_quartile)


def judged(run: Measured, reference: Measured, on_cpu: Sequence[Measured] = ()) -> Measured:
    """The run with its judgement. `on_cpu` are the runs that show the CPU's distance from itself."""
    of_cpu = _by_name(each for variant in on_cpu for each in variant.outputs)
    random = unrepeatable_outputs(reference)
    outputs, faults, proving_calls, doubt = [], [], [], None
    for name, comparisons in _by_name(run.outputs).items():
        rounding = Rounding(of_cpu[name], reference.varied)
        steady = [each for each in comparisons if name not in random and rounding.can_judge(each)]
        its_faults = _faults_in(steady, rounding)
        if any(each["has_new_nan"] and each not in steady for each in comparisons):
            its_faults.append(Fault(math.inf, f"{name} has NaN or infinity"))
        calls = {each["call"] for each in steady if not each["is_blank"]}.intersection(reference.varied)
        if its_faults or calls:
            outputs.append(_summary(name, comparisons, agrees=not its_faults))
        elif steady:
            doubt = f"{name} had nothing but zeros or NaN, or was empty"
        else:
            doubt = f"rounding alone changes {name} too much"
        faults += its_faults
        proving_calls.append(len(calls))

    compared_calls, agrees = min(proving_calls, default=0), None
    if faults:
        agrees = False
    elif compared_calls and is_whole(run, reference):
        agrees = True
    fault = max(faults, key=lambda each: each.share, default=None)
    return replace(run, agrees=agrees, judged_outputs=outputs, fault=fault, doubt=doubt, compared_calls=compared_calls)


def is_whole(run: Measured, reference: Measured) -> bool:
    """Whether it has compared every call that the CPU answered."""
    return {each["call"] for each in run.outputs} == set(reference.answered)


def is_gross(fault: Fault) -> bool:
    """NaN, another shape, or an error of a tenth."""
    return fault.share >= _GROSS


def unrepeatable_outputs(reference: Measured) -> set[str]:
    """Those in which the CPU's second run differs from its first."""
    names = set()
    for each in reference.outputs:
        shares = chain(*each["shares"].values())
        if not each["has_its_shape"] or each["unequal_count"] or max(shares, default=0) > _REPEATED:
            names.add(each["name"])
    return names


def _faults_in(comparisons: Sequence[Comparison], rounding: Rounding) -> list[Fault]:
    faults = []
    for each in comparisons:
        name, unequal = each["name"], each["unequal_count"]
        strays = unequal - len(rounding.places[each["call"]].intersection(each["unequal"]))
        if not each["has_its_shape"]:
            faults.append(Fault(math.inf, f"{name} has another shape"))
        elif strays and each["is_float"]:
            faults.append(Fault(math.inf, f"{name} has NaN or infinity in other places"))
        elif strays:
            faults.append(Fault(unequal / each["size"], f"{name} differs in {unequal:,} of {each['size']:,} places"))
        for quantity, shares in each["shares"].items():
            for measure, share in enumerate(shares):
                allowed = rounding.allowed(quantity, measure, each["call"])
                if not share <= allowed:
                    part = name if quantity == "all" else f"a part of {name}"
                    figures = f"{100 * share:.3g}%, where {allowed:.2%} is allowed"
                    faults.append(Fault(share, f"the {_MEASURES[measure]} of {part} is {figures}"))
    return faults


def _summary(name: str, comparisons: Sequence[Comparison], agrees: bool) -> Output:
    worst = max(comparisons, key=lambda each: each.get("max_error", -1))
    figures = [worst.get("max_error", math.nan), worst.get("cosine", math.nan)]
    if not all(map(math.isfinite, figures)):
        return Output(name, agrees, None, None)
    return Output(name, agrees, *figures)


def _by_name(comparisons: Iterable[Comparison]) -> dict[str, list[Comparison]]:
    by_name = defaultdict(list)
    for each in comparisons:
        by_name[each["name"]].append(each)
    return by_name
