"""What `doctor` finds wrong with the installed packages."""

import os
from collections.abc import Iterator, Mapping
from itertools import combinations

from ..environment.inventory import Distribution, Inventory
from ..environment.plan import Planner
from ..messages import Finding, Severity
from ..packages import CPU_RUNTIME, GPU_RUNTIME, HELPER, nvidia_library, share_files

_SET_UP = "Run `imprint-setup` on this environment."


def package_findings(inventory: Inventory, planner: Planner, damaged: Mapping[str, str]) -> Iterator[Finding]:
    builds, explained = inventory.builds, set()
    names = {each.name for each in builds}
    hollow = not os.path.isfile(os.path.join(inventory.folder, "__init__.py"))
    if hollow and (builds or os.path.isdir(inventory.folder)):
        explained |= names
        message = "The onnxruntime package is hollow: uninstalling one build took the files that both shared."
        yield Finding("hollow_package", "error", message, _SET_UP)
    elif names == {CPU_RUNTIME, GPU_RUNTIME} and GPU_RUNTIME in damaged:
        explained |= names
        message = "The CPU build was installed over the GPU build, which silently removes CUDA."
        yield Finding("cpu_build_shadows_gpu", "error", message, f"{_SET_UP} {planner.cpu_build_returns()}")
    elif len(builds) > 1:
        explained |= names
        message = f"{' and '.join(map(str, builds))} share one folder, so removing or upgrading either breaks both."
        yield Finding("builds_clash", "error", message, _SET_UP)
    elif not builds and not (inventory.get(CPU_RUNTIME) or inventory.get(GPU_RUNTIME)):
        yield Finding("runtime_missing", "error", "ONNX Runtime is not installed here.", _SET_UP)
    for one, other in combinations(inventory.nvidia, 2):
        if share_files(one.name, other.name) and one.site == other.site:
            explained |= {one.name, other.name}
            yield Finding(
                "nvidia_wheels_clash",
                "error" if GPU_RUNTIME in names else "warning",
                f"{one} and {other} have overwritten each other's files.",
                "Keep to one CUDA major here. `imprint-setup` repairs it, or names the package that prevents that.",
            )
    for name, fault in damaged.items():
        if name not in explained:
            yield Finding("files_damaged", "error", f"{name} is damaged: {fault}.", "Run `imprint-setup --repair`.")


def library_findings(inventory: Inventory, build: Distribution, cuda_works: bool) -> Iterator[Finding]:
    """For an environment with the GPU build."""
    severity: Severity = "warning" if cuda_works else "error"
    major = inventory.cuda_major(build)
    fitting = inventory.libraries_for(major)
    unfit = [each for each in inventory.nvidia if each not in fitting]
    if unfit and all(nvidia_library(each.name) != "cuda-runtime" for each in fitting):
        message = f"{build} is built for CUDA {major}, but the NVIDIA wheels here are for another major ({unfit[0]})."
        yield Finding("cuda_major_mismatch", severity, message, _SET_UP)
    if masks := _masks(fitting):
        yield Finding(
            "system_library_masks_wheel",
            "warning",
            f"The library path has its own {', '.join(masks[:3])}, which the loader can take before the wheels'.",
            "Take that folder out of LD_LIBRARY_PATH (on Windows, PATH), or the file out of LD_PRELOAD.",
        )
    helper = inventory.get(HELPER)
    if fitting and not any(line.path.endswith(".pth") for line in (helper and helper.record) or ()):
        yield Finding(
            "no_autoload",
            "warning",
            "A program that does not call onnxruntime.preload_dlls() will run on CPU, or on the system's CUDA.",
            "Call it first in your program, or run `imprint-setup --autoload`.",
        )


def _masks(libraries: list[Distribution]) -> list[str]:
    ours = {os.path.realpath(line.path) for each in libraries for line in each.record or ()}
    names = {os.path.basename(path) for path in ours if ".so" in path or path.endswith(".dll")}
    folders = filter(None, os.environ.get("PATH" if os.name == "nt" else "LD_LIBRARY_PATH", "").split(os.pathsep))
    paths = [os.path.join(folder, name) for folder in folders for name in sorted(names)]
    paths += [
        path for path in os.environ.get("LD_PRELOAD", "").replace(":", " ").split() if os.path.basename(path) in names
    ]
    return [path for path in paths if os.path.isfile(path) and os.path.realpath(path) not in ours]
