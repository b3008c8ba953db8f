"""The way in to every command that changes an environment."""

from ..environment import journal
from ..environment.locate import Environment, locate
from ..environment.turn import take_turn
from ..errors import SetupError
from ..messages import Progress
from ..options import Options
from ..storage import writable


def whole_environment(options: Options, progress: Progress) -> Environment:
    """The environment, after undoing whatever a killed run left.

    Call this before importing the rest: if we live in the target, `packaging` may be half moved out of it.
    """
    environment = locate(options)
    if environment.exists and environment.python.externally_managed:
        raise SetupError(
            "externally_managed",
            f"{environment.python.executable} is managed by its distributor (EXTERNALLY-MANAGED).",
            "Use a virtual environment: --venv DIR creates one.",
        )
    if journal.leftovers(environment.home) and writable(environment.home) and not options.dry_run:
        with take_turn(environment, progress):
            return locate(options)
    return environment
