"""Keeps credentials, and the names of people and hosts, out of what we print and store."""

import os
import re


def hide_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)[^/\s]*@", "***@", text)
    return re.sub(r"(://[^\s?]*)\?\S+", r"\1?***", text)


def anonymous(text: str) -> str:
    """Text that is safe in a state file or a bug report."""
    import getpass
    import socket

    text = re.sub(r"hostname=\S+", "hostname=<host>", hide_credentials(text))
    home = os.path.expanduser("~")
    if len(home) > 3:
        text = re.sub(re.escape(home) + r"(?![\w.-])", "~", text, flags=re.IGNORECASE)
    try:
        user = getpass.getuser()
    except (OSError, KeyError, ImportError):  # a container's user often has no name
        user = ""
    # Only inside paths: a user or host called "gpu" or "nvidia" must not censor the prose.
    for name, label in ((socket.gethostname().partition(".")[0], "<host>"), (user, "<user>")):
        if name:
            word = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", re.IGNORECASE)
            text = "".join(
                word.sub(label, part) if "/" in part or "\\" in part else part for part in re.split(r"(\s+)", text)
            )
    return text
