"""The list of providers in `runtime.json`. The start-up hook reads it with `imprint_runtime/offers.py`."""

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
        plugin=OfferedPlugin(distribution=plugin.distribution, module=plugin.module, folder=overlay.name, files=files),
    )


def is_to_be_listed(plugin: Attempt) -> bool:
    """Whether `runtime.json` lists this plugin beside the runtime.

    Programs are offered a listed one only while its verdict is `ok`. So one that is installed stays listed when it is
    passed over here: other machines may share the environment.
    """
    if plugin.base is None or plugin.base.candidate.role == "cpu":
        return False
    if plugin.plan.overlay:
        return True
    return not (plugin.skipped or plugin.has_failed_for_good)


def _binaries_in(overlay: Overlay) -> dict[str, int]:
    """The size of each library. The hook compares them, since loading one that is cut short can kill a program."""
    sizes = {}
    for package in overlay.packages:
        for line in package.record or ():
            if line.is_in_site and is_binary(line.name) and line.size is not None:
                sizes[line.name] = line.size
    return sizes
