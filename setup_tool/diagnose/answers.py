"""Whether a setting's answers are the CPU's, by one rule for every model. Pure.

An output is right if it is within 0.1% of the CPU's, or within twice the CPU's distance from itself. That holds for
the largest error and for the root mean square, of each quantity in it. Shapes, whole numbers, strings and the places
of NaN are equal wherever the CPU's own are.

Each comparison is one output of one call, as `target/outputs.py` measures it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..documents.reports import Output
from .measure import Fault, Measured

Comparison = Mapping[str, Any]

_CLOSE = 0.001
_TIMES_THE_CPUS_OWN = 2
_GROSS = 0.1
_REPEATED = 1e-4  # between two runs of one session, whose threads can add in another order
_MEASURES = ("largest error", "root mean square error")


class Rounding:
    """How far the CPU is from itself in one output: with graph optimisations off, or with its weights nudged."""

    def __init__(self, comparisons: Iterable[Comparison]) -> None:
        self.shares: dict[tuple[str, int], float] = defaultdict(float)  # the worst, by quantity and measure
        self.places: dict[int, set[int]] = defaultdict(set)  # by call: where its whole numbers or its NaN differ
        self.unsteady_calls: set[int] = set()  # in which its shape differs, or more places than are listed
        for each in comparisons:
            if not each["has_its_shape"] or each["unequal_count"] > len(each["unequal"]):
                self.unsteady_calls.add(each["call"])
            self.places[each["call"]].update(each["unequal"])
            for quantity, shares in each["shares"].items():
                for measure, share in enumerate(shares):
                    self.shares[quantity, measure] = max(share, self.shares[quantity, measure])

    def allowed(self, quantity: str, measure: int) -> float:
        return max(_CLOSE, _TIMES_THE_CPUS_OWN * self.shares[quantity, measure])

    @property
    def allows_anything(self) -> bool:
        """An output of zeros would be right."""
        return self.allowed("all", 1) >= 1


def judged(run: Measured, reference: Measured, on_cpu: Sequence[Measured] = ()) -> Measured:
    """The run with its judgement. `on_cpu` are the runs that show the CPU's distance from itself."""
    of_cpu = _by_name(each for variant in on_cpu for each in variant.outputs)
    random = unrepeatable_outputs(reference)
    outputs, faults, proving_calls = [], [], []
    for name, comparisons in _by_name(run.outputs).items():
        rounding = Rounding(of_cpu[name])
        steady = [each for each in comparisons if each["call"] not in rounding.unsteady_calls]
        if name in random or (rounding.allows_anything and _faults_in(steady, Rounding(()))):
            steady = []
        its_faults = _faults_in(steady, rounding) + _new_nan_in([each for each in comparisons if each not in steady])
        calls = {each["call"] for each in steady if each["size"]}.intersection(reference.varied)
        if its_faults or calls:
            outputs.append(_summary(name, comparisons, agrees=not its_faults))
        faults += its_faults
        proving_calls.append(calls)

    is_whole = {each["call"] for each in run.outputs} == set(reference.answered)
    agrees = None
    if faults:
        agrees = False
    elif is_whole and proving_calls and all(proving_calls):
        agrees = True
    return replace(
        run,
        agrees=agrees,
        judged_outputs=outputs,
        fault=max(faults, key=lambda fault: fault.share, default=None),
        compared_calls=len(set().union(*proving_calls)),
    )


def is_gross(fault: Fault) -> bool:
    """NaN, another shape, or an error of a tenth."""
    return fault.share >= _GROSS


def unrepeatable_outputs(reference: Measured) -> set[str]:
    """Those in which the CPU's second run differs from its first."""
    names = set()
    for each in reference.outputs:
        shares = [share for pair in each["shares"].values() for share in pair]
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
                allowed = rounding.allowed(quantity, measure)
                if not share <= allowed:
                    part = name if quantity == "all" else f"a part of {name}"
                    words = f"the {_MEASURES[measure]} of {part} is {share:.2%}, where rounding allows {allowed:.2%}"
                    faults.append(Fault(share, words))
    return faults


def _new_nan_in(uncompared: Sequence[Comparison]) -> list[Fault]:
    return [Fault(math.inf, f"{each['name']} has NaN or infinity") for each in uncompared if each["has_new_nan"]]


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
