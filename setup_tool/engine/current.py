"""What a program that starts now gets, as the start-up hook would decide it."""

import os
from dataclasses import dataclass

from ..environment.inventory import Distribution
from ..environment.overlays import Overlay
from ..packages import CPU_RUNTIME, CUDA_LIBRARIES, GPU_RUNTIME, HELPER, nvidia_library
from ..smoke.run import View
from ..target.imprint_runtime.importing import has_files
from .survey import Snapshot


@dataclass(frozen=True)
class Current:
    build: Distribution | None
    overlay: Overlay | None  # or the spare
    cuda_major: int | None
    libraries: list[Distribution]  # NVIDIA's, or on Windows PyTorch
    missing_libraries: list[str]  # that it was proven with

    @property
    def is_gpu_build(self) -> bool:
        return bool(self.build and self.build.name == GPU_RUNTIME)

    @property
    def view(self) -> View:
        return View(overlay=str(self.overlay.folder) if self.overlay else None)


def current(snapshot: Snapshot) -> Current:
    contents, active = snapshot.contents, snapshot.active.document
    inventory, overlay = contents.inventory, contents.active_overlay or spare_in_use(snapshot)
    in_site = sorted(inventory.builds, key=lambda each: (each in contents.damaged, each.name != GPU_RUNTIME))
    in_site += filter(None, map(inventory.get, (GPU_RUNTIME, CPU_RUNTIME)))
    build = overlay.build if overlay else next(iter(in_site), None)
    if build is None or build.name != GPU_RUNTIME:
        return Current(build, overlay, None, [], [])
    major = inventory.cuda_major(build)
    own = {nvidia_library(package.name): package for package in (overlay.packages if overlay else ())}
    found = {name: contents.library_for(name, major or 0) or own.get(name) for name in CUDA_LIBRARIES}
    required = active.libraries if overlay or active.listed_as == os.path.basename(build.info) else []
    missing = [name for name in required if not found.get(name)]
    return Current(build, overlay, major, [library for library in found.values() if library], missing)


def spare_in_use(snapshot: Snapshot) -> Overlay | None:
    contents = snapshot.contents
    listed = [build for build in contents.inventory.builds if build.ours and build.name == GPU_RUNTIME]
    spares = [each for each in contents.overlays if each.name == snapshot.active.document.spare]
    is_overwritten = listed and not has_files(listed[0].site, snapshot.active.content)
    return spares[0] if is_overwritten and spares else None


def is_hook_missing(snapshot: Snapshot) -> bool:
    """Files of an earlier release's hook still work."""
    start_up = [path for path in snapshot.outdated_hook if path.name in ("imprint_autoload.py", "imprint_runtime.pth")]
    is_current_release = bool(snapshot.active.content) and not snapshot.contents.inventory.inside(HELPER)
    needed = snapshot.outdated_hook if is_current_release else start_up
    return not snapshot.settings.autoload or any(snapshot.outdated_hook[path] and not path.is_file() for path in needed)
