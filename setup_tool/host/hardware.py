"""The tables of `data/hardware.toml`, and the questions that they answer."""

import re
import tomllib
from functools import cache

import msgspec

from .. import shipped
from ..packages import Build


class Platform(msgspec.Struct, frozen=True):
    required: bool
    builds: dict[Build, str]
    markers: dict[str, str]


class Cuda(msgspec.Struct, frozen=True):
    driver: int
    capability: str
    first_runtime: str


class Tables(msgspec.Struct, frozen=True):
    pythons: list[str]
    platforms: dict[str, Platform]
    cuda: dict[int, Cuda]
    architectures: dict[str, list[str]]


@cache
def tables() -> Tables:
    text = (shipped.DATA / "hardware.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), Tables, str_keys=True)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version))


def missing_build(build: Build, platform: str, glibc: str | None) -> str | None:
    """Why ONNX Runtime has no such build for this platform, or None if it has one."""
    known = tables().platforms.get(platform)
    name = "GPU build" if build == "gpu" else "build"
    if known is None and build == "cpu":
        return None  # someone's own lock may have a wheel for it
    if known is None or build not in known.builds:
        return f"ONNX Runtime has no {name} for {platform}"
    oldest = known.builds[build]
    if platform.startswith("linux") and numbers(glibc or "0") < numbers(oldest):
        found = f"glibc {glibc}" if glibc else "another C library (musl?)"
        return f"ONNX Runtime's {name} for {platform} needs glibc {oldest}, and this system has {found}"
    return None


def cuda_of_runtime(version: str) -> int | None:
    """The CUDA major that this release of onnxruntime-gpu was built for."""
    reached = (m for m, cuda in tables().cuda.items() if numbers(version) >= numbers(cuda.first_runtime))
    return max(reached, default=None)


def has_capability(capability: str, patterns: list[str]) -> bool:
    return capability in patterns or f"{capability.partition('.')[0]}.x" in patterns


def architecture(capability: str) -> str | None:
    names = tables().architectures.items()
    return next((name for name, patterns in names if has_capability(capability, patterns)), None)
