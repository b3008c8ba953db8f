"""Runs the real tool, and acts before its file operations in one folder. The product knows nothing of it.

    steps.py FOLDER copy DESTINATION ARGUMENTS...   copies the folder, as `kill -9` would leave it, before each one
    steps.py FOLDER sample DESTINATION ARGUMENTS... likewise, before a seeded third of them
    steps.py FOLDER SIGNAL N ARGUMENTS...           sends the tool that signal before the Nth

At its end it prints the number of operations. What threads stage in the transaction's folder is not copied.
"""

import atexit
import os
import random
import signal
import subprocess
import sys
import threading

OPERATIONS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "open")


def is_an_operation_in(folder, event, arguments):
    if event not in OPERATIONS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return False
    paths = [os.fspath(each) for each in arguments[:2] if isinstance(each, str | os.PathLike)]
    return any(path.startswith(folder) for path in paths)


if __name__ == "__main__":
    from setup_tool.cli.main import main

    folder, action, argument = (sys.argv.pop(1) for _ in range(3))
    operations, chance = [], random.Random(str(sys.argv[1:]))

    def before(event, arguments):
        if not is_an_operation_in(folder, event, arguments):
            return
        operations.append(event)
        if action not in ("copy", "sample"):
            if len(operations) == int(argument):
                os.kill(os.getpid(), getattr(signal, action))
        elif threading.current_thread() is threading.main_thread() and (action == "copy" or chance.random() < 1 / 3):
            subprocess.run(["cp", "-a", folder, os.path.join(argument, str(len(operations)))], check=True)

    sys.addaudithook(before)
    atexit.register(lambda: print(len(operations), file=sys.stderr))
    main()
