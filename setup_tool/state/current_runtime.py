"""The runtime that a program gets if it starts now, as packages: for the commands that test or time it as it is."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..environment.inventory import Distribution
from ..environment.locate import Environment
from ..environment.overlays import Overlay
from ..errors import SetupError
from ..host.driver import Probe
from ..host.hardware import CudaBuild
from ..messages import Finding, Severity
from ..options import SHIPPED, Options
from ..packages import CPU_RUNTIME, CUDNN_OPTIONAL_FROM, GPU_RUNTIME, versions_of
from ..providers import MAIN, ON_CPU, PLUGINS, Provider, provider_named
from ..smoke.run import View
from ..user_python.imprint_runtime.cuda import by_name
from ..versions import release
from .survey import Snapshot, survey


@dataclass(frozen=True)
class Current:
    build: Distribution | None
    overlay: Overlay | None  # or the spare
    view: View
    provider: Provider  # that it was set up for, proven or not
    plugins: Mapping[str, Distribution] = field(default_factory=dict)  # that programs can import, by provider's name
    plugins_beside: Mapping[str, Distribution] = field(default_factory=dict)  # of those, the ones of --beside
    cuda_major: int | None = None
    library_names: tuple[str, ...] = ()
    libraries: tuple[Distribution, ...] = ()  # the packages that they come from: NVIDIA's, or PyTorch
    missing_libraries: tuple[str, ...] = ()  # that it was proven with

    @property
    def is_gpu_build(self) -> bool:
        return self.build is not None and self.build.name == GPU_RUNTIME

    @property
    def overlay_packages(self) -> Sequence[Distribution]:
        return self.overlay.packages if self.overlay else ()

    @property
    def kernel_versions(self) -> dict[str, str]:
        """Of the packages that have the providers' kernels."""
        return versions_of(filter(None, [self.build, *self.plugins.values()]))

    def can_use(self, package: Distribution) -> bool:
        """Whether the package is in site-packages, or in an overlay that programs get."""
        return not package.in_overlay or package in (*self.overlay_packages, *self.plugins_beside.values())

    def package_of(self, provider: Provider) -> Distribution | None:
        """The package that has this provider's kernels."""
        return self.plugins.get(provider.name) if provider.plugin else self.build


def current(snapshot: Snapshot) -> Current:
    """A runtime that is too damaged to be imported still counts, so that its damage is what gets reported."""
    contents, inventory, decision = snapshot.contents, snapshot.contents.inventory, snapshot.decision
    overlay = next((each for each in contents.overlays if str(each.folder) == decision.root), None)
    if decision.is_overlay_damaged:
        overlay = contents.active_overlay
    offered = [plugin.folder for plugin in decision.beside if plugin.folder]
    view = View(found=decision.root, plugins=offered)
    if overlay:
        build, view = overlay.build, replace(view, overlay=str(overlay.folder))
    else:
        listed = [inventory.get(GPU_RUNTIME), *inventory.builds, inventory.get(CPU_RUNTIME)]
        build = contents.package_at(decision.build) or next(filter(None, listed), None)

    provider = ON_CPU
    if decision.plugin:
        provider = provider_named(decision.plugin.name) or ON_CPU
    elif build and build.name == GPU_RUNTIME:
        provider = MAIN
    beside = _plugins([package for package in contents.in_overlays if package.site in offered])
    now = Current(build, overlay, view, provider, plugins_beside=beside)
    now = replace(now, plugins=_plugins([*now.overlay_packages, *inventory.all]) | beside)
    if build is None or not now.is_gpu_build:
        return now
    libraries = by_name(decision.libraries, decision.cuda_major or 0)
    packages = filter(None, map(contents.package_of, libraries.values()))
    return replace(
        now,
        cuda_major=build.cuda_major,
        library_names=tuple(libraries),
        libraries=tuple(dict.fromkeys(packages)),
        missing_libraries=tuple(name for name in decision.required if name not in libraries),
    )


def _plugins(packages: Sequence[Distribution]) -> dict[str, Distribution]:
    """The first copy of each plugin among the packages, by its provider's name."""
    found: dict[str, Distribution] = {}
    for provider in PLUGINS:
        for package in packages:
            if package.name == provider.distribution:
                found.setdefault(provider.name, package)
    return found


def tolerant_survey(options: Options, environment: Environment, probe: Probe) -> tuple[Snapshot, list[Finding]]:
    """An environment can be examined even if its locks or its saved files cannot be read."""
    try:
        return survey(options, environment, probe), []
    except SetupError as error:
        plain = replace(options, locks=Path(SHIPPED), data_dir=Path(os.devnull))
        severity: Severity = "info" if error.code == "lock_missing" else "warning"
        return survey(plain, environment, probe), [Finding(error.code, severity, error.message, error.fix)]


def is_cudnn_optional(now: Current) -> bool:
    return now.build is not None and release(now.build.version) >= release(CUDNN_OPTIONAL_FROM)


def gpu_build(snapshot: Snapshot, now: Current) -> CudaBuild:
    """The GPU build that is installed, or else the GPU lock's."""
    platform, lock = snapshot.machine.python.platform, snapshot.locks.get(MAIN.lock)
    if now.build and now.is_gpu_build:
        return CudaBuild(now.cuda_major, now.build.version, versions_of(now.libraries), platform)
    if lock and lock.runtime:
        return CudaBuild(lock.cuda_major, lock.runtime.version, versions_of(lock.pins), platform)
    return CudaBuild(None, "", {}, platform)
