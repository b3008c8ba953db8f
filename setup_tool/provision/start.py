"""What comes before the flow is imported: finding the environment, recovering it, and starting the probe."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..environment import journal
from ..environment.locate import Environment, locate
from ..environment.turn import take_turn
from ..errors import SetupError
from ..host.driver import Probe
from ..messages import Progress
from ..options import Options
from ..settings import resolve
from ..storage import writable


@contextmanager
def probing(options: Options, find: Callable[[], Environment]) -> Iterator[tuple[Environment, Probe]]:
    """Starts the probe as soon as the profile is known not to be `cpu`, which must not wake a GPU."""
    with Probe() as probe:
        if options.profile in ("auto", "gpu"):
            probe.start()
        environment = find()
        if resolve(options, environment).profile != "cpu":
            probe.start()
        yield environment, probe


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
