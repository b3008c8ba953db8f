"""A machine for one test: an index, locks, an environment and a fake `nvidia-smi`, all in one folder."""

import hashlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
import venv
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pip
import pytest
from filelock import FileLock
from pip._internal.models.scheme import Scheme
from pip._internal.operations.install.wheel import install_wheel

from setup_tool.host import driver
from setup_tool.user_python import graph

from . import forked, wheels
from .server import PATIENCE, Server

ROOT = Path(__file__).parents[2]
TOOL = [sys.executable, "-m", "setup_tool"]
PIP = str(Path(pip.__file__).with_name("__pip-runner__.py"))  # what `pip --python` starts, at half the cost
WITHOUT_COLLECTING = (  # runs a script; pip takes a third longer with the garbage collector
    "import atexit, gc, runpy, sys; gc.disable(); atexit.register(gc.freeze); del sys.argv[0], sys.path[0];"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
RELEASES = {"0.1.0": "842ac38", "0.2.0": "f18ee6f", "0.3.0": "9bc494d"}
RTX = "GPU-00000000-1111-2222-3333-444444444444, NVIDIA GeForce RTX 4080, 8.9"
GTX = "GPU-aaaaaaaa-1111-2222-3333-444444444444, NVIDIA GeForce GTX 1080 Ti, 6.1"
EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE") or os.environ.get("EVERY_STEP"))
_NOT_COMPARED = {".imprint", "__pycache__"}
HAS_REAL_DRIVER = driver.detect().state != "absent"  # asked now, before a test puts a fake one on PATH

ON_GPU, ON_CPU = ("1.32.0", "CUDA", True), ("1.32.0", "CPU", True)
PROVEN = "__import__('imprint_runtime').providers()"
GPU_OK = ("gpu", "cuda", "gpu_ok")
ENGINES = "nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9"
_ONES = np.ones((1, 1, 3, 3), np.float32)
CONV = graph.model("Conv", {"x": _ONES, "w": _ONES}, _ONES[..., :1, :1], {})
DEFINE_CONVOLVE = f"""
import json, numpy, onnxruntime
model = {CONV!r}
def convolve(providers):
    session = onnxruntime.InferenceSession(model, providers=providers)
    [y] = session.run(None, dict.fromkeys("xw", numpy.ones((1, 1, 3, 3), "f")))
    return [onnxruntime.__version__, session.get_providers()[0][:-17], y.item() == 9]
"""
CONVOLVE = f'{DEFINE_CONVOLVE}print(json.dumps(convolve(["CUDAExecutionProvider", "CPUExecutionProvider"])))'

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def __getitem__(self, name):
        return self.json[name]

    @property
    def outcome(self):
        assert "error" not in self.json, self.err
        return self["runtime"], self["device"], self["reason"]["code"]

    @property
    def error(self):
        assert self.code == 1, self.out
        return self["error"]["code"]

    @property
    def findings(self):
        return [finding["code"] for finding in self["findings"] if finding["severity"] != "info"]

    @property
    def settings(self):
        """Of `status`: the entries that have one."""
        return [model for model in self["models"] if not model["as_is"]]

    @property
    def warnings(self):
        return " ".join(self["warnings"])


class Machine:
    """Runs the tool in a folder, with an `nvidia-smi` of its own first on PATH."""

    copy_of_the_tool = None

    def __init__(self, folder, env):
        self.folder, self.venv, self.bin = folder, folder / ".venv", folder / "bin"
        self.bin.mkdir(parents=True)
        unwanted = ("VIRTUAL_ENV", "CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in env.items() if name not in unwanted}
        self.env |= {"PATH": f"{self.bin}{os.pathsep}{env['PATH']}", "IMPRINT_CACHE_DIR": str(folder / "cache")}
        self.env["ORT_DISABLE_TELEMETRY"] = "1"  # with its thread, a forked child hangs when it exits

    def set_driver(self, cuda="13.0", version="580.65.06", gpus=(RTX,), says=None):
        header = says or f"| NVIDIA-SMI {version}   Driver Version: {version}   CUDA Version: {cuda} |"
        (self.bin / "query").write_text("".join(f"{gpu}\n" for gpu in gpus))
        (self.bin / "header").write_text(header + "\n")
        if os.name == "nt":
            script = '@if "%1"=="" (type "%~dp0header") else (type "%~dp0query")\n'
            (self.bin / "nvidia-smi.bat").write_text(script)
        else:
            self.set_smi('if [ $# = 0 ]; then cat "${0%/*}/header"; else cat "${0%/*}/query"; fi')

    def show_memory(self):
        """Has `nvidia-smi` show the memory that the stand-in takes, for as long as its process lives."""
        memory = self.env["STAND_IN_MEMORY"] = str(self.bin / "memory")
        used = f'read pid used < "{memory}"; if kill -0 "$pid"; then echo "$used"; else echo 0; fi'
        others = (self.bin / "nvidia-smi").read_text().partition("\n")[2]
        self.set_smi(f'if [ "$1" = --query-gpu=memory.used ]; then {used}; exit; fi\n{others}')

    def set_smi(self, script):
        draft = self.bin / "draft"
        draft.write_text(f"#!/bin/sh\n{script}\n")
        draft.chmod(0o755)
        draft.replace(self.bin / "nvidia-smi")

    def remove_smi(self):
        for path in self.bin.glob("nvidia-smi*"):
            path.unlink()

    def no_driver(self):
        if HAS_REAL_DRIVER:
            pytest.skip("this machine has a real NVIDIA driver")
        self.remove_smi()

    @property
    def python(self):
        return str(self.venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))

    @property
    def site(self):
        return self.venv / "Lib/site-packages" if os.name == "nt" else next(self.venv.glob("lib/*/site-packages"))

    @property
    def state_file(self):
        return self.venv / ".imprint" / "gpu_state.json"

    @property
    def state(self):
        return json.loads(self.state_file.read_text())

    @property
    def installed(self):
        names = (path.name.removesuffix(".dist-info").split("-") for path in self.site.glob("*.dist-info"))
        return {name.replace("_", "-"): version for name, version in names}

    def start(self, *arguments, command=TOOL, cwd=None, **env):
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=cwd or self.folder,
            env=self._variables(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )

    def text(self, *arguments, command=TOOL, cwd=None, **env):
        situation = Path(cwd or self.folder), self._variables(env), self.copy_of_the_tool
        if forked.can_run(command, *situation):
            return _checked(Run(*forked.run(command, list(map(str, arguments)), *situation, PATIENCE)))
        return finish(self.start(*arguments, command=command, cwd=cwd, **env))

    def _variables(self, changes):
        return {name: str(value) for name, value in (self.env | changes).items() if value is not None}

    def run(self, *arguments, **options):
        return self.text(*arguments, "--json", **options)

    def program(self, source, **env):
        return self.text("-c", source, command=[self.python], **env)

    def gets(self, providers=None, **env):
        """The version that an unmodified program imports, its provider for CUDA, and whether its Conv is right.

        `providers` is the source of that argument, if the program does not simply name CUDA.
        """
        source = f"{DEFINE_CONVOLVE}print(json.dumps(convolve({providers})))" if providers else CONVOLVE
        run = self.program(source, **env)
        assert run.code == 0, run.err
        return tuple(json.loads(run.out))

    @property
    def overlay(self):
        home = self.venv / ".imprint"
        return home / json.loads((home / "runtime.json").read_text())["overlay"]

    def pip(self, *arguments):
        """The real pip, as a user would run it on the environment."""
        run = self.text(*arguments, command=[self.python, "-c", WITHOUT_COLLECTING, PIP])
        assert run.code == 0, run.out + run.err
        return run.out

    def add(self, *paths):
        """pip installs these wheels. Where it has nothing to uninstall first, its installer runs in this process."""
        names = [Path(path).name.partition("-")[0].replace("_", "-") for path in paths]
        if set(names) & set(self.installed):
            self.pip("install", "--no-index", "--no-deps", "--force-reinstall", *paths)
            return
        site, scripts, root = str(self.site), os.path.dirname(self.python), str(self.venv)
        scheme = Scheme(platlib=site, purelib=site, headers=root, scripts=scripts, data=root)
        with patch("sys.executable", self.python):  # for the scripts' first line
            for name, path in zip(names, paths, strict=True):
                install_wheel(name, str(path), scheme, name, warn_script_location=False, requested=True)

    def snapshot(self):
        return snapshot(self.venv)

    def litter(self):
        home = self.venv / ".imprint"
        return [*home.glob("swap-*"), *home.glob(".*.tmp")]


class World(Machine):
    def __init__(self, folder):
        mine = ("PIP_", "IMPRINT_", "UV_", "NVIDIA_", "LD_PRELOAD", "CONDA_", "POETRY_", "PDM_", "PIPENV_", "PIPX_")
        env = {k: v for k, v in os.environ.items() if not k.startswith(mine) and not k.lower().endswith("_proxy")}
        super().__init__(folder, env)
        self.files, self.locks = folder / "files", folder / "my locks"
        self.common = [wheels.numpy(self.files), wheels.wheel(self.files, "protobuf", "7.0")]
        self.cpu, self.gpu = wheels.runtime(self.files, "onnxruntime"), wheels.runtime(self.files)
        self.nvidia = wheels.nvidia(self.files)
        self.lock("cpu", self.cpu)
        self.lock("gpu", self.gpu, *self.nvidia)
        self.server = Server(self.files)
        self.env |= {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": self.server.url,
            "PIP_RETRIES": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "IMPRINT_LOCKS": str(self.locks),
            "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin, and slow the other tests
            "PYTHONUTF8": "1",
            "UV_NO_CONFIG": "1",
        }
        self.set_driver()
        venv.create(self.venv, symlinks=os.name != "nt")

    def lock(self, build, *paths):
        self.locks.mkdir(exist_ok=True)
        (self.locks / f"{build}.lock.txt").write_text(wheels.lock_text([*self.common, *paths]))

    def add_graph_tools(self):
        """What `check` and `tune` read a model's graph with."""
        self.lock("graph", self.cpu, wheels.onnx(self.files))

    def ship(self):
        """Makes the stand-in locks the shipped ones, in a copy of the tool."""
        tool = self.copy_of_the_tool = self.folder / "tool"
        tool.mkdir()
        for name in ("data", "requirements"):
            shutil.copytree(ROOT / name, tool / name)
        for name, path in (("setup_tool", ROOT / "setup_tool"), ("locks", self.locks)):
            (tool / name).symlink_to(path, target_is_directory=True)
        del self.env["IMPRINT_LOCKS"]
        self.env["PYTHONPATH"] = str(tool)

    def fallbacks(self):
        runtime = wheels.runtime(self.files, version="1.26.0", cuda=12)
        self.lock("cuda12", runtime, *wheels.nvidia(self.files, 12))
        self.lock("cuda12-legacy", runtime, *wheels.nvidia(self.files, 12, minor=-14))

    def refresh(self, version="1.33.0", fault=""):
        self.lock("gpu", wheels.runtime(self.files, version=version, fault=fault), *self.nvidia)


def checked_out(version, parent):
    """A folder with the source of a release."""
    folder = parent / version
    with FileLock(parent / f"{version}.lock"):
        if folder.exists():
            return folder
        archive = subprocess.run(["git", "archive", RELEASES[version]], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs a clone that has commit {RELEASES[version]}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        said = subprocess.check_output([*TOOL, "--version"], cwd=folder, text=True)
        assert said.split()[1] == version
    return folder


def finish(process, timeout=PATIENCE):
    with process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return _checked(Run(process.returncode, out, err))


def _checked(run):
    assert "Traceback" not in run.err or "imprint-setup" not in run.err, run.err
    assert "internal_error" not in run.out, run.out
    return run


def _content(path):
    """A Windows launcher holds the time at which it was made, so only its size counts."""
    if path.suffix == ".exe":
        return path.stat().st_size
    data = path.read_bytes()
    return hashlib.sha256(re.sub(rb"\.exe,[^,]+", b".exe", data) if path.name == "RECORD" else data).hexdigest()


def snapshot(root):
    """Every file and folder, apart from bytecode and our own records."""
    return dict(_entries(root, ""))


def _entries(folder, prefix):
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        if entry.name in _NOT_COMPARED or entry.is_symlink():
            continue
        yield prefix + entry.name, _content(Path(entry)) if entry.is_file() else None
        if entry.is_dir():
            yield from _entries(entry, f"{prefix}{entry.name}/")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def let_the_clock_tick():
    """Makes every file older than whatever comes next. The tool keeps no reply that rests on a file that is not."""
    time.sleep(0.03)


def with_mounts(*mounts, command=TOOL):
    """A command that runs in a private mount namespace, after `mount` with each of these argument lists."""
    if not _can_unshare():
        pytest.skip("needs user namespaces")
    script = " && ".join([*(shlex.join(["mount", *map(str, mount)]) for mount in mounts), 'exec "$@"'])
    return ["unshare", "-rm", "sh", "-c", script, "sh", *command]


def read_only(folder):
    return with_mounts(["--bind", folder, folder], ["-o", "remount,bind,ro", folder])


def without_network(command):
    return ["unshare", "-rn", *with_mounts(command=command)]


@cache
def _can_unshare():
    try:
        return (
            subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "x", "/mnt"], capture_output=True).returncode == 0
        )
    except OSError:
        return False
