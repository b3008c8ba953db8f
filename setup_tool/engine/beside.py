"""The candidates of --beside: plugins that programs are offered along with the chosen GPU runtime. Pure."""

from dataclasses import replace

from ..environment.plan_overlay import overlay_of_plugin
from ..messages import Reason
from ..providers import Provider, plugins_named
from .attempt import Attempt
from .candidate import Candidate, gpu_candidate, unavailable
from .rules import with_test_or_reason
from .survey import Snapshot


def choose_beside(snapshot: Snapshot, runtime: Attempt) -> list[Candidate]:
    """Each is proven with the runtime that it will run in, so that has to be chosen first."""
    if snapshot.settings.profile == "cpu":
        return []
    candidates = []
    for provider in plugins_named(snapshot.settings.beside):
        if provider != runtime.candidate.provider:
            candidates.append(_beside(snapshot, provider, runtime))
    return candidates


def _beside(snapshot: Snapshot, provider: Provider, runtime: Attempt) -> Candidate:
    lock = snapshot.locks.get(provider.lock)
    pin = lock.pin(provider.distribution) if lock else None
    if lock is None or pin is None:
        return unavailable(snapshot, "beside", provider)
    plan = overlay_of_plugin(snapshot.contents, lock, pin, runtime.plan)
    candidate = gpu_candidate("beside", provider, plan, snapshot.machine)
    if not runtime.is_on_gpu:
        message = f"{provider.title} is offered only beside a runtime that works on a GPU."
        fix = f"`--fallback {provider.allowed_by}` tries it by itself."
        candidate = replace(candidate, skipped=Reason("no_gpu_runtime", message, fix))
    elif not snapshot.options.smoke:  # an image is built on a machine without the GPU
        candidate = replace(candidate, skipped=None)
    return with_test_or_reason(snapshot, candidate)
