"""The candidates of --beside: plugins that programs are offered along with the chosen GPU runtime. Pure."""

from dataclasses import replace

from ..environment.plan import Plan
from ..environment.plan_overlay import keep_plugin, overlay_of_plugin
from ..messages import Reason
from ..providers import Provider, plugins_named
from .attempt import Attempt
from .candidate import Candidate, gpu_candidate, unavailable
from .rules import with_test_or_reason
from .survey import Snapshot


def choose_beside(snapshot: Snapshot, runtime: Attempt) -> list[list[Candidate]]:
    """For each plugin, its lock's version and then the one that is installed, if that is another.

    A plugin is proven with the runtime that it will run in, so that has to be chosen first.
    """
    if snapshot.settings.profile == "cpu":
        return []
    plugins = []
    for provider in plugins_named(snapshot.settings.beside):
        if provider == runtime.candidate.provider:
            continue
        candidates = [_of_lock(snapshot, provider, runtime)]
        installed = _plan_to_keep(snapshot, provider, runtime.plan)
        if installed and installed.overlay != candidates[0].plan.overlay:
            candidates.append(_beside(snapshot, provider, installed, runtime))
        plugins.append(candidates)
    return plugins


def _of_lock(snapshot: Snapshot, provider: Provider, runtime: Attempt) -> Candidate:
    lock = snapshot.locks.get(provider.lock)
    pin = lock.pin(provider.distribution) if lock else None
    if lock is None or pin is None:
        return unavailable(snapshot, "beside", provider)
    return _beside(snapshot, provider, overlay_of_plugin(snapshot.contents, lock, pin, runtime.plan), runtime)


def _plan_to_keep(snapshot: Snapshot, provider: Provider, runtime: Plan) -> Plan | None:
    """None unless `runtime.json` lists this plugin, and it is whole."""
    contents = snapshot.contents
    for overlay in contents.plugin_overlays:
        names = [package.name for package in overlay.packages]
        if names != [provider.distribution] or not contents.is_intact(overlay.packages):
            continue
        plan = keep_plugin(overlay, runtime)
        for listed in snapshot.active.document.providers:
            if listed.packages == plan.packages:  # its verdict is under the digest of the lock that brought it
                return replace(plan, digest=listed.digest)
        return plan
    return None


def _beside(snapshot: Snapshot, provider: Provider, plan: Plan, runtime: Attempt) -> Candidate:
    candidate = gpu_candidate("beside", provider, plan, snapshot.machine)
    if not runtime.is_on_gpu:
        message = f"{provider.title} is offered only beside a runtime that works on a GPU."
        fix = f"`--fallback {provider.allowed_by}` tries it by itself."
        candidate = replace(candidate, skipped=Reason("no_gpu_runtime", message, fix))
    elif not snapshot.options.smoke:  # an image is built on a machine without the GPU
        candidate = replace(candidate, skipped=None)
    return with_test_or_reason(snapshot, candidate)
