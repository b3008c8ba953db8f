"""Imports a staged numpy, so that Python caches its bytecode."""

from __future__ import annotations

import sys


def answer(site: str) -> None:
    sys.path.insert(0, site)
    __import__("numpy")
