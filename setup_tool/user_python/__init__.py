"""The only code that runs inside the user's interpreter. It imports nothing from the rest of the package."""

from .protocol import MARK

__all__ = ["MARK"]
