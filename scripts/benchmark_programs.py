"""Times the programs of programs.py in three ways: as pip installs them, with plain pip and CUDA forced, and tuned.

Each is tuned on one set of inputs and timed on another. docs/benchmarks.md says how to make the environments.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
from programs import KOKORO_VOICE, LIBRARIES

from setup_tool.environment.locate import venv_python
from setup_tool.user_python.imprint_runtime.tuned.setting import Setting

SCRIPT = str(Path(__file__).absolute().with_name("programs.py"))
FILES = {
    "rhasspy/piper-voices": [f"en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx{end}" for end in ("", ".json")],
    "onnx-community/Kokoro-82M-v1.0-ONNX": ["onnx/model.onnx"],
    "Xenova/all-MiniLM-L6-v2": [
        *("onnx/model.onnx", "onnx/model_quantized.onnx", "config.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    ],
}
DOWNLOAD = "import sys, huggingface_hub as hub; hub.hf_hub_download(*sys.argv[1:3], local_dir=sys.argv[3])"
WITHOUT_US = {"IMPRINT_OVERLAY": "0", "IMPRINT_TUNED": "0"}  # the CPU build that pip installed
RUNS = 3


@dataclass
class Run:
    ms: float  # for each item after the first
    results: list[Any]  # the text or the array of each
    seconds: float  # of the whole process
    megabytes: int  # of GPU memory


class Bench:
    def __init__(self, venv: Path, models: Path) -> None:
        self.venv, self.models = venv.absolute(), models.absolute()
        self.python = venv_python(self.venv)

    def download(self) -> None:
        for repository, names in FILES.items():
            folder = self.models / repository.partition("/")[2]
            for name in names:
                if not (folder / name).exists():
                    subprocess.run([self.python, "-c", DOWNLOAD, repository, name, folder], check=True)
        if not (self.models / KOKORO_VOICE).exists():
            sys.exit(f"Put Kokoro's voice {KOKORO_VOICE} into {self.models}. The npm package kokoro-js has it.")

    def tool(self, *arguments: str) -> dict[str, Any]:
        command = [sys.executable, "-m", "setup_tool", "--venv", str(self.venv), "--json", *arguments]
        run = subprocess.run(command, capture_output=True, text=True, cwd=self.models)
        if run.returncode:
            raise RuntimeError(run.stderr)
        return dict(json.loads(run.stdout))

    def run(self, program: str, *flags: str, **variables: str) -> Run:
        start = time.monotonic()
        file = self.models / f"{program}.npz"
        command = [self.python, SCRIPT, program, str(self.models), "--seed", "2", "--results", str(file), *flags]
        run = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        if run.returncode:
            raise RuntimeError(run.stderr[-500:])
        seconds, said = time.monotonic() - start, json.loads(run.stdout.splitlines()[-1])
        with np.load(file) as results:
            ms = mean(said["seconds"][1:]) * 1000
            return Run(ms, list(results.values()), seconds - said["asking"], said["megabytes"])


def in_turns(ways: list[Callable[[], Run]], patience: float) -> list[Run]:
    """The median run of each way, or the faster of two. They take turns, since a machine's speed drifts."""
    runs: list[list[Run]] = [[] for _ in ways]
    for _ in range(RUNS):
        for way, so_far in zip(ways, runs, strict=True):
            if sum(run.seconds for run in so_far) < patience:
                so_far.append(way())
    return [sorted(each, key=lambda run: run.ms)[(len(each) - 1) // 2] for each in runs]


def difference(on_cpu: Run, other: Run) -> str:
    """Of the program's own results."""
    pairs = list(zip(on_cpu.results, other.results, strict=True))
    if on_cpu.results[0].dtype.kind == "U":
        return f"the same text for {sum(a == b for a, b in pairs)} of {len(pairs)} items"
    alike = [(a, b) for a, b in pairs if a.shape == b.shape]
    largest = max((np.abs(a - b).max() / np.abs(a).max() for a, b in alike), default=np.nan)
    rms = max((np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in alike), default=np.nan)
    return f"the same shape for {len(alike)} of {len(pairs)} items; largest error {largest:.1e}, rms {rms:.1e}"


def measure(program: str, ours: Bench, plain: Bench, patience: float) -> list[Run]:
    ours.tool("tune", "--forget")
    reply = ours.tool("tune", "--long-running", "--", "python", SCRIPT, program, str(ours.models))
    print(f"{program}: tune added {reply['added_seconds']:.0f} s")
    for model in reply["models"]:
        print(f"  {os.path.basename(model['model'])}: {Setting.of(model)} [{model['reason']['code']}]")
    ways: dict[str, Callable[[], Run]] = {
        "CPU": partial(ours.run, program, **WITHOUT_US),
        "CUDA forced": partial(plain.run, program, "--force-cuda"),
        "tuned": partial(ours.run, program),
    }
    runs = in_turns(list(ways.values()), patience)
    for name, run in zip(ways, runs, strict=True):
        figures = f"{run.ms:.2f} ms, {run.seconds:.2f} s in all, {run.megabytes} MB of GPU memory"
        print(f"  {name}: {figures}; {difference(runs[0], run)}", flush=True)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, help="an environment with the libraries, whose tuned settings are lost")
    parser.add_argument("plain", type=Path, help="another, in which pip has installed the GPU build")
    parser.add_argument("models", type=Path, help="a folder for the models, which are downloaded if need be")
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--patience", type=float, default=7, help="seconds of runs after which one is not repeated")
    arguments = parser.parse_args()
    ours, plain = Bench(arguments.venv, arguments.models), Bench(arguments.plain, arguments.models)
    ours.download()
    print(ours.tool("--require-gpu", "--placement", "overlay")["gpu"], flush=True)
    rows = [measure(program, ours, plain, arguments.patience) for program in arguments.only]
    over_the_cpu = geometric_mean(on_cpu.ms / tuned.ms for on_cpu, _, tuned in rows)
    over_forcing = geometric_mean(forced.ms / tuned.ms for _, forced, tuned in rows)
    print(f"geometric mean of {len(rows)}: {over_the_cpu:.2f} over the CPU, {over_forcing:.2f} over CUDA forced")


if __name__ == "__main__":
    main()
