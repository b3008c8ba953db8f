"""`--dry-run`: the survey and the decision, and what they would lead to."""

import msgspec

from ..decide import Action, decide
from ..environment import journal
from ..environment.plan import Plan, refuse_other_vendors
from ..errors import SetupError
from ..messages import silent
from .previous import find_previous
from .result import Change, DriverVersions, Result, build_of
from .survey import Survey


def preview(survey: Survey) -> Result:
    inventory = survey.inventory
    if not survey.options.replace:
        refuse_other_vendors(inventory)
    facts = survey.facts()
    decision = decide(facts)
    reason, verdict, warnings = (decision.reason, facts.verdict if decision.action is Action.PROVEN else None, [])
    previous = find_previous(survey) if decision.action is Action.FALL_BACK else None
    if previous:
        reason, verdict = previous.kept(reason) if previous.verdict else reason, previous.verdict
        if not verdict:
            warnings.append(f"{previous.name} would be tested first, and kept if it works.")
    keep = decision.action is Action.LEAVE or bool(previous and verdict)
    plan = survey.plan(
        "cpu" if decision.action in (Action.CPU, Action.FALL_BACK) and not keep else "gpu", keep_runtime=keep
    )
    if plan.conflict:
        raise SetupError("conflict", plan.conflict.message, plan.conflict.fix or "")
    if journal.half_done(survey.environment.home):
        warnings.append("Another run's change is unfinished. If that run is dead, a real run undoes it first.")
    runtime = plan.lock.runtime if plan.lock.runtime and plan.lock.runtime in plan.install else inventory.builds[0]
    old, new = ({each.name: each.version for each in side} for side in (plan.remove, plan.install))
    return Result(
        profile=survey.settings.profile,
        runtime=build_of(runtime.name),
        device="cuda" if verdict else None,
        reason=reason,
        changed=False,
        smoke_tested=False,
        downloaded_bytes=0,
        driver=DriverVersions.of(survey.probe.answer),
        warnings=warnings
        + [note.replace("Repaired", "Would repair").replace("Kept", "Would keep") for note in plan.notes],
        gpu=verdict.key.gpu if verdict else None,
        onnxruntime=runtime.version,
        without=survey.settings.without,
        environment=str(survey.environment.root),
        locks=survey.settings.locks_name,
        changes=[Change(name, old.get(name), new.get(name)) for name in sorted({*old, *new})],
        dry_run=True,
        would_download_bytes=_download_size(survey, plan) if plan.install else 0,
    )


def _download_size(survey: Survey, plan: Plan) -> int | None:
    """None if the sources don't tell at once: a dry run needs no network."""
    from .install import open_fetcher, sources_for

    sources = msgspec.structs.replace(sources_for(survey, plan.lock), retries=0, timeout=5)
    try:
        with open_fetcher(survey, sources, silent) as fetcher:
            sizes = [each.to_download for each in fetcher.find(plan.install)]
    except SetupError:
        return None
    return None if None in sizes else sum(filter(None, sizes))
