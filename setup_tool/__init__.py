"""Puts the right ONNX Runtime into a Python environment, and proves that it works."""

from importlib import import_module
from typing import TYPE_CHECKING

from .api import ensure, status
from .errors import SetupError
from .messages import Event, Reason
from .version import __version__

if TYPE_CHECKING:
    from .provision.result import GpuRequiredError, Result
    from .provision.status import Status

__all__ = ["Event", "GpuRequiredError", "Reason", "Result", "SetupError", "Status", "__version__", "ensure", "status"]

if not TYPE_CHECKING:
    _LATER = {"GpuRequiredError": "result", "Result": "result", "Status": "status"}

    def __getattr__(name: str) -> object:
        """These bring in the whole flow, which `--help` and a run that must recover first do without."""
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".provision.{_LATER[name]}", __name__), name)
