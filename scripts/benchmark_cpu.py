"""Times programs on the CPU, untuned and with our threads, in turns: under a quota, among workers, alone, and idling.

The quota needs Linux, and the right to make a cgroup. docs/benchmarks.md says how to make the environment.
"""

import argparse
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean, mean, median

from benchmark_programs import SCRIPT, Bench

ITEMS = {"piper": 6, "rapidocr": 4, "magika": 150, "fastembed_query": 150}
# For each situation: the programs with their items, and their further arguments.
SITUATIONS = {
    "quota": (ITEMS, []),
    "workers": (ITEMS, ["--workers", "4"]),
    "alone": ({"piper": 10, "rapidocr": 5, "magika": 300, "fastembed_query": 400}, []),
    "idling": ({"text_angle": 50, "fastembed_query": 50}, ["--rate", "20"]),
}
# It prints the time for loading the module that counts cores, and for choosing and installing the hook's policies.
IMPORT = """
import time
from imprint_runtime import importing
spent = []
def timed(function):
    def call(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent.append(time.perf_counter() - start)
        return result
    return call
timed(importing.policies.cores.__spec__.loader.exec_module)(importing.policies.cores)
importing.policies.for_program = timed(importing.policies.for_program)
importing.sessions.wrap = timed(importing.sessions.wrap)
importing.records.folder_of_settings = lambda: None  # which is no part of this
import onnxruntime
print(sum(spent) * 1000)
"""


@contextmanager
def quota(cores: int) -> Iterator[list[str]]:
    """Yields the start of a command that runs under it."""
    top, file = Path("/sys/fs/cgroup"), "cpu.max"
    if not (top / "cgroup.controllers").exists():  # v1
        top, file = top / "cpu", "cpu.cfs_quota_us"
    group = top / f"imprint-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / file).write_text(str(cores * 100_000))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        group.rmdir()


def run(command: Sequence[str], tuned: str) -> tuple[float, float]:
    """The milliseconds of a worker's item after the first, and the cores that all workers kept busy."""
    output = subprocess.check_output([*command, "--seed", "2"], env={**os.environ, "IMPRINT_TUNED": tuned}, text=True)
    workers = list(map(json.loads, output.splitlines()))
    return max(mean(each["seconds"][1:]) for each in workers) * 1000, sum(each["cores"] for each in workers)


def compare(name: str, command: Sequence[str], runs: int) -> float:
    """Prints the medians and the ranges, and returns the speed-up."""
    untuned, tuned = zip(*[(run(command, "0"), run(command, "1")) for _ in range(runs)], strict=True)
    words, medians = [], list[float]()
    for results in (untuned, tuned):
        times, cores = zip(*results, strict=True)
        medians.append(median(times))
        words.append(f"{median(times):.2f} ms ({min(times):.2f} to {max(times):.2f}) on {median(cores):.2f} cores")
    print(f"  {name}: {' -> '.join(words)}: {medians[0] / medians[1]:.2f}", flush=True)
    return medians[0] / medians[1]


def time_the_import(bench: Bench) -> None:
    with quota(2) as limited:
        for name, before in (("with no limit", []), ("under a quota", limited)):
            times = [float(subprocess.check_output([*before, str(bench.python), "-c", IMPORT])) for _ in range(15)]
            print(f"importing onnxruntime {name}: {median(times):.2f} ms more")


def measure(bench: Bench, situation: str, program: str, runs: int) -> float:
    items, flags = SITUATIONS[situation]
    command = [str(bench.python), SCRIPT, program, str(bench.models), "--items", str(items[program]), *flags]
    if situation == "quota":
        with quota(2) as limited:
            return compare(program, [*limited, *command], runs)
    reply = bench.tool("tune", "--long-running", "--", *command)
    model = reply["models"][0]
    print(f"  tune added {reply['added_seconds']:.0f} s: threads={model['threads']} spinning={model['spinning']}")
    try:
        return compare(program, command, runs)
    finally:
        bench.tool("tune", "--forget")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("models", type=Path, help="the folder that benchmark_programs.py has filled")
    parser.add_argument("--only", nargs="+", choices=SITUATIONS, default=list(SITUATIONS))
    parser.add_argument("--programs", nargs="+", choices=ITEMS, help="in place of each situation's own")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    bench = Bench(arguments.venv, arguments.models)
    bench.tool("--profile", "cpu")
    if "quota" in arguments.only:
        time_the_import(bench)
    for situation in arguments.only:
        print(situation, flush=True)
        programs = arguments.programs or SITUATIONS[situation][0]
        gains = [measure(bench, situation, program, arguments.runs) for program in programs]
        print(f"  geometric mean: {geometric_mean(gains):.2f}", flush=True)


if __name__ == "__main__":
    main()
