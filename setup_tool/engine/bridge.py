"""A bridge: the runtime that a swap is about to put into site-packages, as an overlay that lasts for that swap.

It is made of hard links in the transaction's folder. While site-packages is half changed, programs import the bridge.
"""

import os
from pathlib import Path

from .._plumbing.files import link_or_copy, make_folder, share_like
from ..environment import overlays
from ..environment.inventory import Distribution
from ..environment.journal import Transaction
from ..environment.overlays import Overlay
from ..packages import RUNTIMES, is_part_of_runtime
from ..target.imprint_runtime.decision import IN_USE
from .outcome import Outcome


def build_bridge(outcome: Outcome, transaction: Transaction) -> Overlay | None:
    """None if site-packages will have no build whose files a RECORD lists."""
    environment = outcome.snapshot.environment
    home = environment.home.stat()
    incoming: list[Distribution] = []
    for part in outcome.chosen.parts:
        if part.staged.site:
            packages = overlays.read_overlay(environment, part.staged.site).packages
            incoming += [package for package in packages if is_part_of_runtime(package.name)]
    kept_build = None
    if not any(package.name in RUNTIMES for package in incoming):
        kept_build = _whole_build_that_stays(outcome)
        if kept_build is None:
            return None

    folder = transaction.new_folder()
    for package in incoming:
        for link in _link_files(package, folder):
            share_like(link, home)
    if kept_build:
        _link_files(kept_build, folder)
    (folder / IN_USE).touch()
    share_like(folder / IN_USE, home)
    return overlays.read_overlay(environment, folder)


def _whole_build_that_stays(outcome: Outcome) -> Distribution | None:
    contents = outcome.snapshot.contents
    for build in contents.inventory.builds:
        if build not in outcome.remove and build.record and contents.is_intact([build]):
            return build
    return None


def _link_files(package: Distribution, folder: Path) -> list[Path]:
    links = []
    for line in package.record or ():
        link = folder / line.name
        if line.is_in_site and os.path.isfile(line.path) and not link.exists():  # two wheels can ship one file
            make_folder(link.parent)
            link_or_copy(os.path.realpath(line.path), link)
            links.append(link)
    return links
