"""The packages behind the decision of what a program that starts now gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..environment.inventory import Distribution
from ..environment.overlays import Overlay
from ..packages import CPU_RUNTIME, GPU_RUNTIME
from ..providers import MAIN, ON_CPU, PLUGINS, Provider, provider_named
from ..smoke.run import View
from ..target.imprint_runtime.cuda import by_name
from .survey import Snapshot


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
        return {package.name: package.version for package in (self.build, *self.plugins.values()) if package}

    def can_use(self, package: Distribution) -> bool:
        """Whether the package is in site-packages, or in an overlay that programs get."""
        return not package.in_overlay or package in (*self.overlay_packages, *self.plugins_beside.values())

    def package_of(self, provider: Provider) -> Distribution | None:
        """The package that has this provider's kernels."""
        return self.plugins.get(provider.name) if provider.plugin else self.build


def current(snapshot: Snapshot) -> Current:
    """A runtime that is too damaged to be imported still counts, so that its damage is what gets reported."""
    contents, decision = snapshot.contents, snapshot.decision
    overlay = _overlay(snapshot)
    if overlay:
        build, view = overlay.build, View(overlay=str(overlay.folder), found=decision.root)
    else:
        build, view = contents.package_at(decision.build) or _listed_build(snapshot), View(found=decision.root)
    offered = [plugin.folder for plugin in decision.beside if plugin.folder]
    beside = _plugins([package for package in contents.in_overlays if package.site in offered])
    now = Current(build, overlay, replace(view, plugins=offered), _provider(snapshot, build), plugins_beside=beside)
    now = replace(now, plugins=_plugins([*now.overlay_packages, *contents.inventory.all]) | beside)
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


def _overlay(snapshot: Snapshot) -> Overlay | None:
    if snapshot.decision.is_overlay_damaged:
        return snapshot.contents.active_overlay
    for overlay in snapshot.contents.overlays:
        if str(overlay.folder) == snapshot.decision.root:
            return overlay
    return None


def _listed_build(snapshot: Snapshot) -> Distribution | None:
    inventory = snapshot.contents.inventory
    return inventory.get(GPU_RUNTIME) or next(iter(inventory.builds), None) or inventory.get(CPU_RUNTIME)


def _provider(snapshot: Snapshot, build: Distribution | None) -> Provider:
    plugin = snapshot.decision.plugin
    if plugin:
        return provider_named(plugin.name) or ON_CPU
    if build and build.name == GPU_RUNTIME:
        return MAIN
    return ON_CPU


def _plugins(packages: Sequence[Distribution]) -> dict[str, Distribution]:
    """The first copy of each plugin among the packages, by its provider's name."""
    found: dict[str, Distribution] = {}
    for provider in PLUGINS:
        for package in packages:
            if package.name == provider.distribution:
                found.setdefault(provider.name, package)
    return found
