"""Puts the right ONNX Runtime into a Python environment, and proves that it works."""

from importlib import import_module

from .version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import ensure, status
    from .application.start import enable_gpu
    from .documents.runs import GpuRequiredError, Result, Status
    from .errors import SetupError
    from .messages import Event, Reason

__all__ = ["Event", "GpuRequiredError", "Reason", "Result", "SetupError", "Status", "enable_gpu", "ensure", "status"]

_MODULES = {
    "Event": "messages",
    "GpuRequiredError": "documents.runs",
    "Reason": "messages",
    "Result": "documents.runs",
    "SetupError": "errors",
    "Status": "documents.runs",
    "enable_gpu": "application.start",
    "ensure": "api",
    "status": "api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imported on first use: recovery, and a run with nothing to do, need only the standard library."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
