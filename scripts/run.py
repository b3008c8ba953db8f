"""Runs imprint-setup from a checkout, with nothing installed but Python."""

import os
import signal
import subprocess
import sys

from toolenv import tool_python

command = [tool_python(), "-m", "setup_tool", *sys.argv[1:]]
if os.name != "nt":
    os.execv(command[0], command)
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the tool, which undoes its work
sys.exit(subprocess.call(command))
