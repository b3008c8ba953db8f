"""The GPU runtime that programs get now, whoever installed it. One that works is not given up for one that does not."""

from collections.abc import Sequence
from dataclasses import replace

from ..documents.stored import ActiveRuntime
from ..environment.plan import Contents, Plan
from ..environment.plan_in_place import keep_runtime
from ..environment.plan_overlay import keep_overlay
from ..lockfile.lock import Pin
from ..packages import GPU_RUNTIME, WEBGPU_PLUGIN, nvidia_library
from . import cuda, webgpu
from .candidate import Candidate, Machine


def candidate(
    machine: Machine, contents: Contents, active: ActiveRuntime, base: Plan, exact: bool, supply: Sequence[Pin] = ()
) -> Candidate | None:
    """None unless there is one, and it is whole. `supply` has libraries to add for a build in site-packages."""
    inventory, overlay = contents.inventory, contents.active_overlay
    build = overlay.build if overlay else contents.gpu_build
    if build is None or build.name != GPU_RUNTIME:
        return None
    major = inventory.cuda_major(build)
    if overlay:
        own = {nvidia_library(each.name) for each in overlay.packages}
        around = contents.libraries(major or 0)
        if any(name not in own and name not in around for name in active.libraries):
            return None
        lenders = [contents.package_of(around[name]) for name in active.libraries if name in around]
        parts = [*overlay.packages, *filter(None, lenders)]
        plan = keep_overlay(contents, overlay, active.libraries, base)
    else:
        parts = [build, *inventory.libraries_for(major)]
        plan = keep_runtime(contents, base.lock, build, exact=exact, supply=supply)
    if not contents.is_intact(parts):
        return None
    is_recorded = build.ours and active.backend and active.backend.startswith(cuda.backend_of(major))
    backend = str(active.backend) if is_recorded else cuda.backend_of(major)
    return replace(cuda.for_major(machine, plan, major, backend), is_installed=True)


def on_webgpu(machine: Machine, contents: Contents, active: ActiveRuntime, base: Plan, exact: bool) -> Candidate | None:
    """None unless programs get WebGPU now, and its files are whole."""
    inventory, overlay = contents.inventory, contents.active_overlay
    parts = list(overlay.packages) if overlay else [*inventory.builds, *inventory.inside(WEBGPU_PLUGIN)]
    has_build_and_plugin = len(parts) == 2 and any(package.name == WEBGPU_PLUGIN for package in parts)
    if active.backend != "webgpu" or not has_build_and_plugin or not contents.is_intact(parts):
        return None
    if overlay and overlay.build:
        plan = keep_overlay(contents, overlay, (), base)
    else:
        plan = keep_runtime(contents, base.lock, parts[0], exact=exact)
    return replace(webgpu.candidate(machine, plan), is_installed=True)
