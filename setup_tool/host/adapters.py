"""The graphics adapters of any vendor, for a provider that runs on Vulkan, Direct3D 12 or Metal."""

import os
import sys
from dataclasses import dataclass

from .._plumbing.children import ask
from .._plumbing.redaction import printable
from .driver import TIMEOUT

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"  # the plugin's own variable


@dataclass(frozen=True)
class Adapter:
    name: str
    driver: str
    software: bool


@dataclass(frozen=True)
class Graphics:
    has_loader: bool = True  # on Linux, Vulkan's
    adapters: tuple[Adapter, ...] = ()
    software_allowed: bool = False

    @property
    def adapter(self) -> Adapter | None:
        """The adapter that a provider is expected to take."""
        usable = [each for each in self.adapters if self.software_allowed or not each.software]
        return min(usable, key=lambda each: each.software, default=None)


def detect_graphics() -> Graphics:
    reply = ask(sys.executable, "drivers.graphics_adapters", {}, TIMEOUT, flags=["-S"]).wait().reply()
    if reply is None:
        return Graphics()
    adapters = tuple(Adapter(printable(each["name"]), each["driver"], each["software"]) for each in reply["adapters"])
    return Graphics(reply["loader"], adapters, os.environ.get(ALLOW_SOFTWARE) == "1")
