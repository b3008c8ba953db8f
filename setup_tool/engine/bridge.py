"""A bridge: the runtime that a swap is about to put into site-packages, as an overlay that lasts for that swap.

It is made of hard links in the transaction's folder. While site-packages is half changed, programs import the bridge.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from .._plumbing.files import link_or_copy, make_folder, share_like
from ..environment import overlays
from ..environment.inventory import Distribution
from ..environment.journal import Transaction
from ..environment.overlays import Overlay
from ..packages import RUNTIMES, is_part_of_runtime
from ..target.imprint_runtime.decision import IN_USE
from .stage import Staged
from .survey import Snapshot
from .work import Work


def build_bridge(snapshot: Snapshot, work: Work, staged: Sequence[Staged], transaction: Transaction) -> Overlay | None:
    """None if site-packages will have no build whose files a RECORD lists."""
    environment, home = snapshot.environment, snapshot.environment.home.stat()
    incoming: list[Distribution] = []
    for site in filter(None, (each.site for each in staged)):
        packages = overlays.read_overlay(environment, site).packages
        incoming += [package for package in packages if is_part_of_runtime(package.name)]
    staying: list[Distribution] = []
    if not any(package.name in RUNTIMES for package in incoming):
        staying = _build_that_stays(snapshot, work)
        if not staying:
            return None

    folder = transaction.new_folder()
    for package in incoming:
        for link in _link_files(package, folder):
            share_like(link, home)
    for package in staying:
        _link_files(package, folder)
    (folder / IN_USE).touch()
    share_like(folder / IN_USE, home)
    return overlays.read_overlay(environment, folder)


def _build_that_stays(snapshot: Snapshot, work: Work) -> list[Distribution]:
    contents = snapshot.contents
    builds = [build for build in contents.inventory.builds if build not in work.remove]
    return [build for build in builds if build.record and contents.is_intact([build])][:1]


def _link_files(package: Distribution, folder: Path) -> list[Path]:
    links = []
    for line in package.record or ():
        link = folder / line.name
        if line.is_in_site and os.path.isfile(line.path) and not link.exists():  # two wheels can ship one file
            make_folder(link.parent)
            link_or_copy(os.path.realpath(line.path), link)
            links.append(link)
    return links
