"""Does what a message tells its reader to do."""

import os
import re
import shlex
from pathlib import Path

from .world import TOOL


def follow(world, fix, cwd=None):
    """Runs a fix's first command, and each that it says to run then."""
    fix = fix.replace("~/", f"{Path.home()}/")
    for line in [re.search("`(.+?)`", fix)[1], *re.findall("then (?:run )?`(.+?)`", fix)]:
        program, *arguments = shlex.split(line, posix=os.name != "nt")
        if program == "export":
            name = arguments[0].partition("=")[0]
            world.env[name] = world.text("-c", f'{line}; printf %s "${name}"', command=["sh"]).out
            continue
        output = arguments[arguments.index(">") + 1] if ">" in arguments else None
        arguments = arguments[:-2] if output else arguments
        command = TOOL if program == "imprint-setup" else [program]
        run = world.text(*arguments, command=command, cwd=cwd, UV_DEFAULT_INDEX=world.server.url, UV_NO_CACHE=1)
        assert run.code == 0, run.err
        if output:
            (Path(cwd or world.folder) / output).write_text(run.out)
