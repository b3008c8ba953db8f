"""What `run` does once the environment is set up. It takes plain documents, as a repeated reply has no model."""

from collections.abc import Sequence
from typing import Any

from ..environment import launch
from ..environment.launch import Activation
from ..errors import SetupError
from . import render
from .console import Console


def require_command(words: Sequence[str]) -> Sequence[str]:
    if not words:
        raise SetupError("usage", "run needs a command.", "For example: `imprint-setup run -- python app.py`.")
    return words


def report_and_start(
    console: Console, result: dict[str, Any], require_gpu: bool, activation: Activation, command: Sequence[str]
) -> int:
    """Returns only if there is no GPU for --require-gpu, and on Windows."""
    is_news = result["changed"] or result["smoke_tested"]
    if not (is_news or console.verbose):
        console.quiet = True
    code = render.show(console, result, require_gpu)
    if code != render.OK:
        return code
    variables = activation.variables()
    if require_gpu:
        variables["IMPRINT_STRICT"] = "1"
    return launch.become(activation.resolved(command, variables), variables)
