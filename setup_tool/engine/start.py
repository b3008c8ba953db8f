"""What comes before the engine is imported: finding the environment, and undoing what a killed run left."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..environment.access import recovered
from ..environment.locate import Environment
from ..errors import file_errors
from ..host.driver import Probe
from ..messages import Progress
from ..options import Options


@contextmanager
def prepared(options: Options, progress: Progress) -> Iterator[tuple[Environment, Probe]]:
    """The driver is slow to answer, so it is asked at once if the profile is known not to be `cpu`."""
    with file_errors(), Probe() as probe:
        if options.profile in ("auto", "gpu"):
            probe.start()
        yield recovered(options, progress), probe
