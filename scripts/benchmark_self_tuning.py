"""Times whole runs of programs that tune themselves: the first start against an untuned one, and the second against
one after `tune`.

docs/benchmarks.md says how to make the environment. Its tuned settings are lost.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

SCRIPT = Path(__file__).with_name("programs.py")


def tuners_of(python: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if python in words and any("tune.waiter" in word for word in words):
            found.append(process)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the environment's", type=os.path.abspath)
    parser.add_argument("models")
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    def tool(*words: str) -> None:
        command = [sys.executable, "-m", "setup_tool", "tune", "--python", arguments.python, *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def seconds(command: list[str], **variables: str) -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
        return time.perf_counter() - started

    print("program, and seconds: untuned, first start, the tuner, second start, after tune")
    tool("--auto")
    for program in arguments.programs:
        command = [arguments.python, str(SCRIPT), program, arguments.models]
        tool("--forget")
        untuned, first = [], []
        for _ in range(arguments.rounds):
            untuned.append(seconds(command, IMPRINT_TUNED="0"))
            first.append(seconds(command))
            for tuner in tuners_of(arguments.python):
                with suppress(psutil.Error):
                    tuner.terminate()
            psutil.wait_procs(tuners_of(arguments.python))
        seconds(command)
        started = time.perf_counter()
        psutil.wait_procs(tuners_of(arguments.python))
        figures = [median(untuned), median(first), time.perf_counter() - started]
        figures.append(median(seconds(command) for _ in range(3)))
        tool("--forget")
        tool("--", *command)
        figures.append(median(seconds(command) for _ in range(3)))
        print(program, *(f"{each:.2f}" for each in figures), f"(first: {figures[1] / figures[0] - 1:+.1%})", flush=True)
    tool("--no-auto")


if __name__ == "__main__":
    main()
