"""Times what a tuned setting costs a program: in a start with a model of 300 MB, and in the shortest call there is.

The entries are written by hand, each for the provider that its program names, so that the sessions take equally long.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from setup_tool.environment.locate import venv_python
from setup_tool.user_python import graph
from setup_tool.user_python.imprint_runtime.tuned import protobuf
from setup_tool.user_python.imprint_runtime.tuned.identity import Digests, Source, identity_of

# It prints the time that passes outside ONNX Runtime's making of the large model's session, whose own time varies more.
START = """
import importlib, sys, time, numpy
from imprint_runtime import importing
policies = importlib.import_module('.policies', importing.__package__)
spent, for_program = [], policies.for_program
def timed(function):
    def call(*arguments, **named):
        start = time.perf_counter()
        result = function(*arguments, **named)
        spent.append(time.perf_counter() - start)
        return result
    return call
policies.for_program = timed(for_program)
import onnxruntime
sessions = importlib.import_module('.sessions', importing.__package__)
at_import, path, provider = spent.pop(), sys.argv[1], sys.argv[3]
sessions.plain_session(onnxruntime, sys.argv[2], providers=[provider])  # what any first session pays
kind = onnxruntime.InferenceSession
kind._create_inference_session = timed(kind._create_inference_session)
start = time.perf_counter()
session = kind(path, providers=[provider])
print((at_import + time.perf_counter() - start - max(spent)) * 1000)
"""
CALL = """
import sys, timeit, numpy, onnxruntime
session, feeds = onnxruntime.InferenceSession(sys.argv[2], providers=[sys.argv[3]]), {"x": numpy.ones(1, "f")}
print(min(timeit.repeat(lambda: session.run(None, feeds), number=1000, repeat=25)) * 1000)
"""


def write_models(folder: Path) -> list[str]:
    x = np.ones(1, np.float32)
    tiny = graph.model("Relu", {"x": x}, x, {})
    (folder / "tiny.onnx").write_bytes(tiny)
    (folder / "large.onnx").write_bytes(tiny + protobuf.field(6, "x" * 300_000_000))  # as its doc_string
    time.sleep(0.1)  # a file that is newer than this is hashed each time
    return [str(folder / "large.onnx"), str(folder / "tiny.onnx")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path, help="an environment that is set up on a GPU, and has no tuned model")
    venv = parser.parse_args().venv.absolute()
    command = [sys.executable, "-m", "setup_tool", "status", "--json", "--venv", str(venv)]
    status = json.loads(subprocess.check_output(command))
    file = Path(status["state_file"]).with_name("tuned.json")
    if status["models"]:
        sys.exit("Run `imprint-setup tune --forget` first.")

    def measure(source: str, *arguments: str, tuned: str = "1") -> float:
        variables = {**os.environ, "IMPRINT_TUNED": tuned}
        command = [str(venv_python(venv)), "-c", source, *arguments]
        return median(float(subprocess.check_output(command, env=variables)) for _ in range(3))

    with tempfile.TemporaryDirectory() as folder:
        paths = write_models(Path(folder))
        entry = {"conditions": {}, "options": {}, "guards": {}, "is_random": False, "fork_signs": [], "packages": {}}
        entry |= {"gpu": status["recorded_key"]["gpu"], "time": "", "moves": True, "corrects": False}
        identities = [{"model": path, **identity_of(Source(path), Digests(str(file.parent)))} for path in paths]
        try:
            for provider in ("CPUExecutionProvider", "CUDAExecutionProvider"):
                models = [{**each, **entry, "provider": provider} for each in identities]
                file.write_text(json.dumps({"schema": 1, "models": models}))
                for what, source, unit in (("a start", START, "ms"), ("a call", CALL, "microseconds")):
                    more = measure(source, *paths, provider) - measure(source, *paths, provider, tuned="0")
                    print(f"{provider}, {what}: {more:.1f} {unit} more", flush=True)
        finally:
            file.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
