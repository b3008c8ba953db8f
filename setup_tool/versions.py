"""Compares the versions of packages, drivers, Pythons and GPUs."""

from packaging.version import InvalidVersion, Version


def release(version: str) -> tuple[int, ...]:
    """The version's numbers, so that a nightly build of 1.29 counts as 1.29.

    What is not a version is older than any.
    """
    try:
        return Version(version).release
    except InvalidVersion:
        return (0,)


def major(version: str) -> int:
    return release(version)[0]


def same_version(one: str, other: str) -> bool:
    try:
        return one == other or Version(one) == Version(other)
    except InvalidVersion:
        return False
