"""Keeps credentials, control characters and the names of people and hosts out of what we print and store."""

import os
import re
from contextlib import suppress

_ADDRESS = re.compile(r"\b(?:https?|socks\w*|git\+\w+|ssh)://\S+", re.IGNORECASE)
_PARTS = re.compile(r"(?P<scheme>[\w+]+)://(?:[^/?#]*@)?(?P<host>[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?(?:[/?#][^@]*)?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def safe_address(address: str) -> str:
    """The scheme and the host. A secret can be in any other part, and anywhere in an address that is malformed."""
    parts = _PARTS.fullmatch(address)
    if parts is None:
        return "an address that is not shown"
    return f"{parts['scheme']}://{parts['host']}"


def hide_addresses(text: str) -> str:
    """Cuts each address in another program's output down to its host."""
    return _ADDRESS.sub(lambda match: safe_address(match[0]), text)


def safe_line(line: str) -> str:
    """The start of a line from a lock or a requirements file, up to the first word that could hold a secret."""
    shown = []
    for word in line[:999].partition(" --hash")[0].split():
        if re.search(r"[@/:?]", word) and word not in (":all:", ":none:"):
            shown.append("...")
            break
        shown.append(word)
        if word.startswith("-") and word not in ("-e", "-r", "-c", "--no-binary"):
            shown[-1] = word.partition("=")[0]
            break
    return printable(" ".join(shown))[:80]


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return _CONTROL.sub("?", text)


def anonymous(text: str) -> str:
    """Text that is safe in a state file or a bug report."""
    import getpass
    import socket

    text = re.sub(r"hostname=\S+", "hostname=<host>", hide_addresses(text))
    home = os.path.expanduser("~")
    if len(home) > 3:
        text = re.sub(re.escape(home) + r"(?![\w.-])", "~", text, flags=re.IGNORECASE)
    names = {socket.gethostname().partition(".")[0]: "<host>"}
    with suppress(OSError, KeyError, ImportError):  # a container's user often has no name
        names.setdefault(getpass.getuser(), "<user>")
    words = re.split(r"(\s+)", text)
    for name in filter(None, names):
        whole_name = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", re.IGNORECASE)
        # Only inside paths: a user or host called "gpu" or "nvidia" must not censor the prose.
        words = [whole_name.sub(names[name], word) if "/" in word or "\\" in word else word for word in words]
    return "".join(words)
