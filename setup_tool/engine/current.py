"""The packages behind the decision of what a program that starts now gets."""

from dataclasses import dataclass

from ..environment.inventory import Distribution
from ..environment.overlays import Overlay
from ..packages import CPU_RUNTIME, GPU_RUNTIME
from ..smoke.run import View
from ..target.imprint_runtime.cuda import by_name
from .survey import Snapshot


@dataclass(frozen=True)
class Current:
    build: Distribution | None
    overlay: Overlay | None  # or the spare
    view: View
    cuda_major: int | None = None
    library_names: tuple[str, ...] = ()
    libraries: tuple[Distribution, ...] = ()  # the packages that they come from: NVIDIA's, or PyTorch
    missing_libraries: tuple[str, ...] = ()  # that it was proven with

    @property
    def is_gpu_build(self) -> bool:
        return bool(self.build and self.build.name == GPU_RUNTIME)


def current(snapshot: Snapshot) -> Current:
    """A runtime that is too damaged to be imported still counts, so that its damage is what gets reported."""
    contents, decision = snapshot.contents, snapshot.decision
    overlay = next((each for each in contents.overlays if str(each.folder) == decision.root), None)
    if decision.is_overlay_damaged:
        overlay = contents.active_overlay
    build = overlay.build if overlay else contents.package_at(decision.build) or _listed_build(snapshot)
    view = View(overlay=str(overlay.folder) if overlay else None, found=decision.root)
    if build is None or build.name != GPU_RUNTIME:
        return Current(build, overlay, view)
    libraries = by_name(decision.libraries, decision.cuda_major or 0)
    packages = filter(None, map(contents.package_of, libraries.values()))
    return Current(
        build,
        overlay,
        view,
        cuda_major=contents.inventory.cuda_major(build),
        library_names=tuple(libraries),
        libraries=tuple(dict.fromkeys(packages)),
        missing_libraries=tuple(name for name in decision.required if name not in libraries),
    )


def _listed_build(snapshot: Snapshot) -> Distribution | None:
    inventory = snapshot.contents.inventory
    return inventory.get(GPU_RUNTIME) or next(iter(inventory.builds), None) or inventory.get(CPU_RUNTIME)
