"""What a run reports."""

from collections.abc import Collection
from typing import Literal

import msgspec

from ..environment.inventory import Inventory
from ..errors import SetupError
from ..host.driver import Driver
from ..messages import Document, Reason
from ..options import Profile
from ..packages import GPU_RUNTIME, Build

Device = Literal["cuda", "cpu"]


class DriverVersions(msgspec.Struct, frozen=True):
    version: str | None = None
    cuda: str | None = None

    @classmethod
    def of(cls, driver: Driver | None) -> "DriverVersions":
        return cls(driver.version, driver.cuda) if driver else cls()


class Change(msgspec.Struct, frozen=True):
    """Equal versions mean a repair."""

    name: str
    old: str | None
    new: str | None


class Result(Document, frozen=True, kw_only=True):
    profile: Profile
    runtime: Build
    device: Device | None  # None only on a dry run
    reason: Reason
    changed: bool
    smoke_tested: bool
    downloaded_bytes: int
    driver: DriverVersions
    warnings: list[str]
    gpu: str | None
    onnxruntime: str | None
    without: tuple[str, ...]
    environment: str
    locks: str
    changes: list[Change]
    dry_run: bool = False
    would_download_bytes: int | None = None

    @property
    def gpu_ruled_out(self) -> bool:
        """What `--require-gpu` fails on. A dry run that would test CUDA has ruled nothing out."""
        return self.device != "cuda" and self.reason.code != "smoke_pending"


class GpuRequiredError(SetupError):
    """A GPU was required and is not proven. The run itself finished: see `result`."""

    def __init__(self, result: Result) -> None:
        reason = result.reason
        super().__init__(
            "gpu_required", f"A GPU is required. {reason.message}", reason.fix or "Use the profile auto or gpu."
        )
        self.result = result


def build_of(name: str) -> Build:
    return "gpu" if name == GPU_RUNTIME else "cpu"


def changes_between(before: Inventory, after: Inventory, reinstalled: Collection[str]) -> list[Change]:
    if before is after:
        return []
    old, new = ({each.name: each.version for each in side.all if each.inside} for side in (before, after))
    names = sorted(name for name in {*old, *new} if name in reinstalled or old.get(name) != new.get(name))
    return [Change(name, old.get(name), new.get(name)) for name in names]
