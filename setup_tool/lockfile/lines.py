"""The logical lines of a file in pip's requirements format."""

import re
from collections.abc import Iterator

_COMMENT = re.compile(r"(?:^|(?<=\s))#.*")
_NOTE = re.compile(r"^[ \t]*#[ \t]*(accept|targets|inputs|from):[ \t]*(.*?)[ \t]*$", re.MULTILINE | re.IGNORECASE)


def notes_in(text: str) -> list[tuple[str, str]]:
    """The comments that speak to imprint-setup, such as `# accept: average-pool`. pip ignores them."""
    return [(kind.lower(), words) for kind, words in _NOTE.findall(text)]


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line without its comment and joined with its continuations, and the number of its first line."""
    parts: list[str] = []
    first = 0
    for number, physical in enumerate([*text.split("\n"), ""], start=1):
        line = (_COMMENT.sub("", physical) if "#" in physical else physical).strip()
        first = first if parts else number
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := " ".join(parts).strip():
                yield first, joined
            parts = []
