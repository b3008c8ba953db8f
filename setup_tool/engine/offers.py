"""The list of providers in `runtime.json`. The start-up hook reads it with `imprint_runtime/offers.py`."""

from collections.abc import Sequence

from ..documents.stored import OfferedPlugin, OfferedProvider
from ..environment.overlays import Overlay
from ..providers import Provider
from ..target.imprint_runtime.folders import is_binary
from .attempt import Attempt


def own_offer(provider: Provider, backend: str, digest: str) -> OfferedProvider:
    """The runtime's own provider. If that is a plugin, it lies with the runtime."""
    plugin = None
    if provider.plugin:
        plugin = OfferedPlugin(distribution=provider.plugin.distribution, module=provider.plugin.module)
    return OfferedProvider(name=provider.name, title=provider.title, backend=backend, digest=digest, plugin=plugin)


def offer_beside(attempt: Attempt, overlay: Overlay) -> OfferedProvider:
    candidate, plugin = attempt.candidate, attempt.candidate.provider.plugin
    assert plugin
    files = _binaries_in(overlay)
    return OfferedProvider(
        name=candidate.provider.name,
        title=candidate.provider.title,
        backend=candidate.backend,
        digest=attempt.plan.digest,
        packages=attempt.plan.packages,
        plugin=OfferedPlugin(distribution=plugin.distribution, module=plugin.module, folder=overlay.name, files=files),
    )


def plugins_to_list(attempts: Sequence[Attempt], runtime: Attempt) -> list[Attempt]:
    """One version of each plugin beside the runtime. Programs are offered it only while its verdict is `ok`."""
    if runtime.candidate.role == "cpu":
        return []
    versions: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        if attempt.candidate.role == "beside":
            versions.setdefault(attempt.candidate.backend, []).append(attempt)
    return list(filter(None, map(_version_to_list, versions.values())))


def _version_to_list(attempts: Sequence[Attempt]) -> Attempt | None:
    for attempt in attempts:
        if attempt.why_not is None:
            return attempt
    for attempt in reversed(attempts):  # what is installed stays: other machines may share the environment
        if attempt.plan.overlay:
            return attempt
    for attempt in attempts:
        if attempt.failure and not attempt.failure.lasting:  # the next run tests it again
            return attempt
    return None


def _binaries_in(overlay: Overlay) -> dict[str, int]:
    """The size of each library. The hook compares them, since loading one that is cut short can kill a program."""
    sizes = {}
    for package in overlay.packages:
        for line in package.record or ():
            if line.is_in_site and is_binary(line.name) and line.size is not None:
                sizes[line.name] = line.size
    return sizes
