"""What each build of ONNX Runtime needs of a platform, a driver and a GPU, from `data/hardware.toml`."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from string import ascii_lowercase

from .. import shipped
from ..messages import Reason
from ..packages import GPU_RUNTIME, cuda_of_library, nvidia_library
from ..versions import major, release
from .driver import Driver, Gpu


@dataclass(frozen=True)
class Platform:
    required: bool
    builds: dict[str, str]  # by distribution: the oldest glibc or macOS that it runs on
    markers: dict[str, str]


@dataclass(frozen=True)
class Cuda:
    driver: int
    capability: str
    first_runtime: str
    libraries: list[str]  # requirements, as are the next
    cuda_extra: list[str]


@dataclass(frozen=True)
class Tables:
    pythons: list[str]
    other_builds: list[str]
    without_cuda_extra: list[str]  # ranges of onnxruntime-gpu
    platforms: dict[str, Platform]
    cuda: dict[int, Cuda]
    cudnn: dict[str, str]  # from this release on, the oldest compute capability
    kernels: dict[str, dict[str, list[str]]]  # by release of onnxruntime-gpu, then by platform
    architectures: dict[str, list[str]]


@cache
def tables() -> Tables:
    data = tomllib.loads((shipped.DATA / "hardware.toml").read_text(encoding="utf-8"))
    data["platforms"] = {name: Platform(**row) for name, row in data["platforms"].items()}
    data["cuda"] = {int(major): Cuda(**row) for major, row in data["cuda"].items()}
    return Tables(**data)


def markers_of(platform: str, python: str) -> dict[str, str]:
    """The values of the environment markers for CPython on one of the tables' platforms."""
    full = f"{python}.0"
    return tables().platforms[platform].markers | {
        "python_version": python,
        "python_full_version": full,
        "implementation_version": full,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "platform_release": "0",
        "platform_version": "0",
    }


def missing_build(distribution: str, platform: str, glibc: str | None) -> str | None:
    """Why ONNX Runtime has no such build for this platform, or None if it has one."""
    known = tables().platforms.get(platform)
    name = "GPU build" if distribution == GPU_RUNTIME else "build"
    if known is None and distribution != GPU_RUNTIME:
        return None  # someone's own lock may have a wheel for it
    if known is None or distribution not in known.builds:
        return f"ONNX Runtime has no {name} for {platform}"
    oldest = known.builds[distribution]
    if platform.startswith("linux") and release(glibc or "0") < release(oldest):
        found = f"glibc {glibc}" if glibc else "another C library (musl?)"
        return f"ONNX Runtime's {name} for {platform} needs glibc {oldest}, and this system has {found}"
    return None


def cuda_of_runtime(version: str) -> int | None:
    """The CUDA major that this release of onnxruntime-gpu was built for."""
    reached = [major for major, cuda in tables().cuda.items() if release(version) >= release(cuda.first_runtime)]
    return max(reached, default=None)


def runtimes_for_cuda(major: int) -> str:
    """The range of onnxruntime-gpu's releases that were built for one of the tables' CUDA majors."""
    cuda = tables().cuda
    if major + 1 in cuda:
        return f">={cuda[major].first_runtime},<{cuda[major + 1].first_runtime}"
    return f">={cuda[major].first_runtime}"


def _runs_on(kernel: str, capability: tuple[int, ...]) -> bool:
    built_for = release(kernel.strip(ascii_lowercase))
    if kernel.endswith("a"):
        return capability == built_for
    if kernel.startswith("ptx"):
        return capability >= built_for
    return capability[0] == built_for[0] and capability >= built_for


def has_capability(capability: str, patterns: list[str]) -> bool:
    return capability in patterns or f"{capability.partition('.')[0]}.x" in patterns


def architecture(capability: str) -> str | None:
    for name, patterns in tables().architectures.items():
        if has_capability(capability, patterns):
            return name
    return None


class CudaBuild:
    """What is unknown, of the build or of the machine, rules nothing out."""

    def __init__(self, cuda_major: int | None, version: str, packages: Mapping[str, str], platform: str) -> None:
        self._cuda, self._version, self._platform = cuda_major, version, platform
        self._needs = tables().cuda.get(cuda_major or 0)
        self._cudnn = _cudnn_version(packages, cuda_major or 0)

    def gpu_to_test(self, driver: Driver) -> Gpu | None:
        """The first that is known to fit, else the first that may, else any."""
        return min(driver.gpus, key=lambda gpu: (self._misfit(gpu) is not None, not gpu.capability), default=None)

    def gate(self, driver: Driver) -> Reason | None:
        """The GPU comes first: no driver helps one that is too old."""
        return self._misfit(self.gpu_to_test(driver)) or self._old_driver(driver)

    def _misfit(self, gpu: Gpu | None) -> Reason | None:
        if gpu is None or not gpu.capability:
            return None
        has, capability = f"{gpu.name} has compute capability {gpu.capability}", release(gpu.capability)
        fix = "Another driver won't help."
        if self._needs and capability < release(self._needs.capability):
            return Reason("gpu_too_old", f"{has}, and CUDA {self._cuda} needs {self._needs.capability}.", fix)
        kernels = tables().kernels.get(self._version, {}).get(self._platform)
        # The same release exists for other CUDA majors on other indexes, with other kernels.
        is_known_build = self._cuda is not None and self._cuda == cuda_of_runtime(self._version)
        if is_known_build and kernels is not None and not any(_runs_on(kernel, capability) for kernel in kernels):
            message = f"{has}, for which {GPU_RUNTIME} {self._version} has no kernels on {self._platform}."
            return Reason("no_kernel", message, fix)
        for first, oldest in tables().cudnn.items():
            if self._cudnn and release(self._cudnn) >= release(first) and capability < release(oldest):
                return Reason("gpu_too_old", f"{has}, and cuDNN {self._cudnn} needs {oldest}.", fix)
        return None

    def _old_driver(self, driver: Driver) -> Reason | None:
        name = f"NVIDIA driver {driver.version}" if driver.version else "The NVIDIA driver"
        if self._cuda and driver.cuda and major(driver.cuda) < self._cuda:
            message = f"{name} supports CUDA {driver.cuda}, and the GPU build needs CUDA {self._cuda}."
        elif self._needs and driver.version and not driver.cuda and major(driver.version) < self._needs.driver:
            message = f"{name} is too old for CUDA {self._cuda}, which the GPU build needs."
        else:
            return None
        update = f"the driver to {self._needs.driver} or later" if self._needs else "the driver"
        if any(re.search("nvgpu|^(Orin|Xavier|Tegra)", gpu.name) for gpu in driver.gpus):
            update = f"JetPack, which brings a Jetson's driver, to one that has CUDA {self._cuda}"
        return Reason("driver_too_old", message, f"Update {update}, then run `imprint-setup update`.")


def _cudnn_version(packages: Mapping[str, str], cuda_major: int) -> str | None:
    """The version of the cuDNN that gets loaded: one for an older CUDA is someone else's, and comes first."""
    for name in sorted(packages, key=cuda_of_library):
        if nvidia_library(name) == "cudnn" and cuda_of_library(name) <= cuda_major:
            return packages[name]
    return None
