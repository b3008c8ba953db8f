"""What a package's name says about it."""

import re
from collections.abc import Iterable
from typing import Protocol

from .providers import PLUGIN_DISTRIBUTIONS
from .user_python.imprint_runtime import cuda

CPU_RUNTIME = "onnxruntime"
GPU_RUNTIME = "onnxruntime-gpu"
RUNTIMES = (CPU_RUNTIME, GPU_RUNTIME)
HELPER = "imprint-runtime"  # what a list of changes calls our start-up hook
INSTALLER = cuda.INSTALLER
WHEEL_HASH_FILE = "imprint-wheel.sha256"  # in the dist-info folder of what we install

CUDA_LIBRARIES = cuda.LIBRARIES  # those of NVIDIA's that the CUDA provider loads

# What `--without NAME` leaves out, and what then does not run. cuBLAS arrives as cuDNN's dependency, but
# the provider links it, so it stays.
OPTIONAL = {"cudnn": ("cudnn",), "cufft": ("cufft", "nvjitlink")}
CUDNN_OPTIONAL_FROM = "1.28"  # of onnxruntime-gpu
NEEDED_FOR = {"cudnn": "convolution, pooling, batch normalization and recurrent layers", "cufft": "FFT operators"}

_SEPARATORS = re.compile(r"[-_.]+")
_NVIDIA = re.compile(r"nvidia-(.+?)(?:-cu(\d+))?")


class Versioned(Protocol):
    """A lock's pin, or an installed package."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...


def versions_of(packages: Iterable[Versioned]) -> dict[str, str]:
    return {package.name: package.version for package in packages}


def canonical(name: str) -> str:
    # Not packaging's: recovery must work while a swap has moved that library out of our own environment.
    return _SEPARATORS.sub("-", name).lower()


def nvidia_library(name: str) -> str | None:
    """`cudnn` for `nvidia-cudnn-cu13`; None for what is not NVIDIA's."""
    match = _NVIDIA.fullmatch(name)
    return match[1] if match else None


def is_part_of_runtime(name: str) -> bool:
    """Whether an overlay can hold this package: a build, a plugin, or a library that it loads."""
    return name in (*RUNTIMES, *PLUGIN_DISTRIBUTIONS) or nvidia_library(name) in CUDA_LIBRARIES


def cuda_suffix(name: str) -> int | None:
    """13 for `nvidia-cudnn-cu13`."""
    match = _NVIDIA.fullmatch(name)
    return int(match[2]) if match and match[2] else None


def cuda_of_library(name: str) -> int:
    """The CUDA major of an NVIDIA wheel. Most names lost their suffix at 13."""
    return cuda_suffix(name) or 13


def share_files(one: str, other: str) -> bool:
    """Builds of one NVIDIA library for two CUDA majors write the same paths, if both names have a suffix."""
    both_suffixed = cuda_suffix(one) and cuda_suffix(other)
    return bool(one != other and both_suffixed and nvidia_library(one) == nvidia_library(other))


def left_out(name: str, without: tuple[str, ...]) -> bool:
    return any(nvidia_library(name) in OPTIONAL[choice] for choice in without)
