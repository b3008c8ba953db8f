"""Times the programs of programs.py untuned, tuned, and with each setting forced on all their sessions.

Each is tuned on one set of inputs and timed on another. docs/benchmarks.md says how to make the environment.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Any

import numpy as np
from programs import MAIN_PROGRAMS, PROGRAMS

from setup_tool._plumbing.words import setting_in_words
from setup_tool.environment.locate import venv_python
from setup_tool.providers import MAIN, ON_CPU, PLUGINS
from setup_tool.target import graph
from setup_tool.target.imprint_runtime.identity import identity_of

SCRIPT = str(Path(__file__).with_name("programs.py"))
FILES = {
    "rhasspy/piper-voices": [f"en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx{end}" for end in ("", ".json")],
    "onnx-community/Kokoro-82M-v1.0-ONNX": ["onnx/model.onnx"],
    "Xenova/all-MiniLM-L6-v2": [
        *("onnx/model.onnx", "onnx/model_quantized.onnx", "config.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    ],
}
DOWNLOAD = "import sys, huggingface_hub as hub; hub.hf_hub_download(*sys.argv[1:3], local_dir=sys.argv[3])"
# What a setting costs a program: the lookup of the largest model, and a call of the smallest there can be.
OVERHEADS = """
import sys, time, timeit, numpy, onnxruntime
from imprint_runtime import identity, process, records
start = time.perf_counter()
assert identity.matching(records.tuned_settings(process.HOME), sys.argv[1])
print(f"a lookup: {(time.perf_counter() - start) * 1e3:.2f} ms")
session, feeds = onnxruntime.InferenceSession(sys.argv[2]), {"x": numpy.ones(1, "f")}
runs = type(session).run, type(session).run.__wrapped__
tuned, plain = (min(timeit.repeat(lambda: run(session, None, feeds), number=1000, repeat=9)) for run in runs)
print(f"a call: {(tuned - plain) * 1e3:.1f} microseconds more")
"""
FORCED = [
    (provider.name, options)
    for provider in (ON_CPU, MAIN, *PLUGINS)
    for options in ({}, *(dict(setting.options) for setting in provider.settings))
]


@dataclass
class Run:
    items: list[float]  # the seconds of each
    texts: list[str | None]
    seconds: float
    stderr: str

    @property
    def ms(self) -> float:
        """For each item after the first."""
        return mean(self.items[1:]) * 1000


@dataclass
class Row:
    untuned: list[Run] = field(default_factory=list)
    tuned: list[Run] = field(default_factory=list)
    tuned_for_the_whole_run: list[Run] = field(default_factory=list)
    forced: dict[str, float] = field(default_factory=dict)
    replies: list[dict[str, Any]] = field(default_factory=list)


class Bench:
    def __init__(self, venv: Path, models: Path) -> None:
        self.venv, self.models, self.python = venv, models, venv_python(venv)

    def download(self) -> None:
        for repository, names in FILES.items():
            folder = self.models / repository.partition("/")[2]
            for name in names:
                if not (folder / name).exists():
                    subprocess.run([self.python, "-c", DOWNLOAD, repository, name, folder], check=True)

    def tool(self, *arguments: str) -> dict[str, Any]:
        command = [sys.executable, "-m", "setup_tool", "--venv", str(self.venv), "--json", *arguments]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(run.stderr)
        return dict(json.loads(run.stdout))

    def tune(self, program: str, *flags: str) -> dict[str, Any]:
        start = time.monotonic()
        reply = self.tool("tune", *flags, "--", "python", SCRIPT, program, str(self.models))
        return {**reply, "all_added_seconds": time.monotonic() - start - reply["command_seconds"]}

    def run(self, program: str, *flags: str) -> Run:
        start = time.monotonic()
        command = [self.python, SCRIPT, program, str(self.models), "--seed", "2", *flags]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if run.returncode:
            raise RuntimeError(f"{program} failed: {run.stderr[-500:]}")
        said = json.loads(run.stdout.splitlines()[-1])
        return Run(said["seconds"], said["texts"], time.monotonic() - start, run.stderr)

    def runs(self, program: str, number: int) -> list[Run]:
        return [self.run(program) for _ in range(number)]

    def measure_tuned(self, program: str, runs: int, whole_run: bool) -> Row:
        row = Row(untuned=[self.run(program)])
        if row.untuned[0].seconds > 5:  # repeating these would add minutes
            runs = 1
        row.untuned += self.runs(program, runs - 1)
        row.replies.append(self.tune(program, "--long-running"))
        row.tuned = self.runs(program, runs)
        self.forget()
        if whole_run:
            row.replies.append(self.tune(program))
            row.tuned_for_the_whole_run = row.untuned
            if any(model["tuned"] for model in row.replies[-1]["models"]):
                row.tuned_for_the_whole_run = self.runs(program, runs)
                self.forget()
        return row

    def measure_forced(self, program: str, row: Row) -> None:
        """A setting is cut short once it has lost to the tuned program. Its time is then scaled by that program's."""
        tuned = middle(row.tuned)
        for provider, options in FORCED:
            if options and program.startswith("fastembed"):  # they are about convolutions, and it has none
                continue
            flags = "--force", json.dumps([provider, options]), "--give-up", str(sum(tuned.items[1:]) * 1.1)
            try:
                run = self.run(program, *flags)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"forced to {setting_in_words(provider, options)}: {error}")
                continue
            ratio = sum(run.items[1:]) / sum(tuned.items[1 : len(run.items)])
            row.forced[setting_in_words(provider, options)] = ratio * tuned.ms

    def measure_overheads(self, gpu: str) -> None:
        """The settings are written by hand, since no call is as short as this one."""
        x, tiny = np.ones(1, np.float32), self.models / "relu.onnx"
        tiny.write_bytes(graph.model("Relu", {"x": x}, x, {}))
        paths = [str(self.models / "Kokoro-82M-v1.0-ONNX/onnx/model.onnx"), str(tiny)]
        setting = {"provider": ON_CPU.name, "options": {}, "gpu": gpu, "packages": {}, "time": ""}
        models = [{"model": path, **identity_of(path), **setting} for path in paths]
        file = Path(self.tool("status")["state_file"]).with_name("tuned.json")
        file.write_text(json.dumps({"schema": 1, "models": models}))
        subprocess.run([self.python, "-c", OVERHEADS, *paths], check=True)
        file.unlink()

    def forget(self) -> None:
        if self.tool("tune", "--forget")["forgotten"]:
            self.tool("update")


def middle(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.ms)[len(runs) // 2]


def show(program: str, row: Row) -> None:
    untuned, tuned = middle(row.untuned), middle(row.tuned)
    print(f"{program}: {untuned.ms:.2f} ms untuned, {tuned.ms:.2f} ms tuned, {untuned.ms / tuned.ms:.2f} times as fast")
    if any(untuned.texts):
        same = sum(before == after for before, after in zip(untuned.texts, tuned.texts, strict=True))
        print(f"  the same text for {same} of {len(tuned.texts)} items")
    print(f"  lines on stderr: {len(untuned.stderr.splitlines())} untuned, {len(tuned.stderr.splitlines())} tuned")
    for reply in row.replies:
        chosen = [setting_in_words(model["provider"], model["options"]) for model in reply["models"]]
        print(f"  {reply['judged_by']}: tune added {reply['all_added_seconds']:.1f} s, and chose {', '.join(chosen)}")
    if row.tuned_for_the_whole_run:
        before, after = (median(run.seconds for run in runs) for runs in (row.untuned, row.tuned_for_the_whole_run))
        print(f"  the whole run: {before:.2f} s untuned, {after:.2f} s tuned without --long-running")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, help="an environment with the libraries, whose settings it changes")
    parser.add_argument("models", type=Path, help="a folder for the models, which are downloaded if need be")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=[each.__name__ for each in MAIN_PROGRAMS])
    parser.add_argument("--runs", type=int, default=3, help="of each short program; the median counts")
    parser.add_argument("--skip", nargs="+", choices=["whole-run", "forced"], default=[])
    parser.add_argument("--replies", type=Path, help="a file for the replies of tune")
    arguments = parser.parse_args()
    bench = Bench(arguments.venv.absolute(), arguments.models.absolute())
    bench.download()
    gpu = bench.tool("--require-gpu")["gpu"]
    print(gpu, flush=True)
    bench.forget()
    bench.measure_overheads(gpu)
    rows = {}
    for program in arguments.only:
        try:
            rows[program] = bench.measure_tuned(program, arguments.runs, "whole-run" not in arguments.skip)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            print(f"{program} is left out: {error}")
            bench.forget()
            continue
        show(program, rows[program])
        if arguments.replies:
            arguments.replies.write_text(json.dumps({name: row.replies for name, row in rows.items()}))
    speed_ups = [middle(row.untuned).ms / middle(row.tuned).ms for row in rows.values()]
    print(f"geometric mean of {len(rows)}: {geometric_mean(speed_ups):.2f}")
    if "forced" in arguments.skip:
        return
    bench.tool("--beside", "all")
    for program, row in rows.items():
        bench.measure_forced(program, row)
        times = ", ".join(f"{setting} {ms:.2f}" for setting, ms in row.forced.items())
        ratio = middle(row.tuned).ms / min(row.forced.values())
        print(f"{program}: {ratio:.2f} of the best forced setting ({times})")


if __name__ == "__main__":
    main()
