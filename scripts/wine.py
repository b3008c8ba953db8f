"""Runs the real tool on Windows Python and the real Windows wheels, under Wine, from a bundle and with no network.

    sudo apt install wine wine64 binutils-mingw-w64-x86-64
    micromamba create -p winpy --platform win-64 -c conda-forge python=3.11   # 3.12 does not start under Wine 8
    .tool/bin/python scripts/wine.py winpy/python.exe

It covers both placements, the start-up hook, repairs, `run`, `uninstall`, an application that tunes itself, and a swap
while a program has the runtime loaded. A loaded DLL cannot be deleted, so it stays in `.imprint` until a later run.
It does not show CUDA, a real `nvidia-smi.exe`, NTFS, virus scanners or the console.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import Any

# Wine's own C++ runtime is too incomplete for ONNX Runtime, and its debugger would wait for a click after a crash.
OVERRIDES = "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d"
APP = "my app é"
NEED_WHEELS = ("--profile", "uninstall")
PYTHON = f"{APP}/Scripts/python.exe"

CUDNN_IN_USE = """
import ctypes, onnxruntime
kernel, path = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(999)
kernel.GetModuleHandleW.restype = ctypes.c_void_p
kernel.GetModuleFileNameW(ctypes.c_void_p(kernel.GetModuleHandleW("cudnn64_9.dll")), path, 999)
print(ascii(path.value))
"""
SELF_TUNING = """
import setup_tool
setup_tool.enable_gpu(tune=True)
import numpy, onnxruntime
from setup_tool.user_python import graph
x = numpy.arange(64, dtype="f")
session = onnxruntime.InferenceSession(graph.model("Relu", {"x": x}, x, {}))
[session.run(None, {"x": x}) for _ in range(20)]
print(flush=True)
input()
"""


def start(*command: str) -> "subprocess.Popen[bytes]":
    """Windows Python under Wine needs pipes for all three streams."""
    return subprocess.Popen(["wine", *command], stdin=PIPE, stdout=PIPE, stderr=PIPE)


def run(*command: str) -> bytes:
    process = start(*command)
    out, err = process.communicate(timeout=900)
    if process.returncode or b"\0" in out + err or b"\\u0000" in out:
        sys.exit(f"FAILED: {command} exited {process.returncode}\n{(out + err).decode(errors='replace')}")
    return out


def tool(*arguments: str, locks: str = "usb") -> Any:
    offline = ("--offline", "--wheelhouse", "usb", "--locks", locks) if arguments[0] in NEED_WHEELS else ()
    return json.loads(run("tool/Scripts/imprint-setup.exe", *arguments, *offline, "--venv", APP, "--json"))


def expect(what: str, holds: object, seen: object) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {what}: {seen}", flush=True)
    if not holds:
        sys.exit(1)


def builds() -> list[str]:
    return [path.name.partition("-")[0] for path in Path(APP).glob("Lib/site-packages/onnxruntime*.dist-info")]


def program(source: str) -> tuple[str, str]:
    out, err = start(PYTHON, "-c", source).communicate(timeout=900)
    return out.decode().strip(), err.decode(errors="replace").strip()


def overlay() -> None:
    moved = tool("--profile", "gpu", "--placement", "overlay")
    expect("move to an overlay", (moved["placement"], builds()) == ("overlay", ["onnxruntime"]), moved["changes"][-2:])
    run(PYTHON, "-m", "pip", "install", "--no-index", "--find-links", "usb", "--force-reinstall", "onnxruntime")
    where = "import onnxruntime; print(onnxruntime.get_device(), 'overlays' in onnxruntime.__file__)"
    expect("programs get it after pip has run", program(where)[0] == "GPU True", program(where))

    [cudnn] = Path(APP).glob(".imprint/overlays/*/nvidia/cudnn/bin")
    torch = Path(APP, "Lib/site-packages/torch/lib")
    shutil.copytree(cudnn, torch)
    loaded = program(CUDNN_IN_USE)[0]
    expect("the cuDNN in PyTorch's folder comes first", "torch" in loaded, loaded)
    shutil.rmtree(torch.parent)

    (cudnn / "cudnn_engines_precompiled64_9.dll").unlink()
    out, err = program("import onnxruntime; print(onnxruntime.get_available_providers())")
    expect("the guard turns CUDA off", "CUDA" not in out and "precompiled64_9.dll is missing" in err, err)

    holder = start(PYTHON, "-uc", "import onnxruntime; print(); input()")
    assert holder.stdout
    holder.stdout.readline()
    tool("--profile", "gpu")
    expect("a running program keeps its overlay", (cudnn / "cudnn64_9.dll").exists(), cudnn.parents[2].name)
    holder.communicate(b"\n")
    tool("uninstall")
    expect("uninstall", program(where)[0] == "CPU False" and not Path(APP, ".imprint").exists(), builds())


def run_a_command() -> None:
    ours = ("tool/Scripts/imprint-setup.exe", "run", "--venv", APP, "--", "python", "-uc")
    words = ["--json", "two words", 'a "quote"', "", "*"]
    echo = start(*ours, "import json, sys; print(json.dumps([input(), *sys.argv[1:]])); sys.exit(42)", *words)
    said = json.loads(echo.communicate(b"typed\n", timeout=900)[0])
    expect("run leaves the arguments and streams to its command", said == ["typed", *words], said)
    expect("and the exit code", echo.returncode == 42, echo.returncode)

    # Wine's own process cannot be killed in Windows' way from outside, so the command kills the tool.
    kill = "import os, sys, time; os.kill(int(sys.argv[1]), 9); time.sleep(20); print('lived on')"
    launcher = (
        "import os, runpy, sys; sys.argv.append(str(os.getpid())); runpy.run_module('setup_tool', {}, '__main__')"
    )
    killed = start("tool/Scripts/python.exe", "-c", launcher, *ours[1:], kill)
    out, err = killed.communicate(timeout=900)
    expect("the command ends when the tool is killed", killed.returncode == 9 and not out, (out, err))


def application() -> None:
    """The tool's own environment stands for an application's."""
    source = "import setup_tool; result = setup_tool.enable_gpu(); import onnxruntime; print(result.reason.code)"
    offline = "import os; os.environ.update(IMPRINT_OFFLINE='1', IMPRINT_WHEELHOUSE='usb');"
    codes = [run("tool/Scripts/python.exe", "-c", offline + source).decode().strip() for _ in range(3)]
    expect("enable_gpu() goes on without a GPU", codes == ["no_gpu"] * 3, codes)


def self_tuning() -> None:
    """Two copies at once, of the tool's own environment as an application."""
    variables = "import os; os.environ.update(IMPRINT_OFFLINE='1', IMPRINT_WHEELHOUSE='usb', IMPRINT_CACHE_DIR='cache')"
    Path("tuning.py").write_text(variables + SELF_TUNING)
    copies = [start("tool/Scripts/python.exe", "tuning.py") for _ in range(2)]
    for copy in copies:
        assert copy.stdout
        copy.stdout.readline()
    run("tool/Scripts/imprint-setup.exe", "clean", "--cache-dir", "cache", "--venv", "tool")
    tallies = list(Path("cache/recordings-v1").glob("*/*.tally"))
    expect("both record into one folder, which `clean` leaves", len(tallies) == 2, tallies)
    said = [copy.communicate(b"\n", timeout=60) for copy in copies]
    deadline = time.monotonic() + 600
    while tallies[0].parent.exists() and time.monotonic() < deadline:
        time.sleep(1)
    tuned = Path("tool/.imprint/tuned.json").exists()
    expect("one tuner tunes it and deletes the recording", tuned and not tallies[0].parent.exists(), said)


def add_missing_dll() -> None:
    """pydantic's core needs ProcessPrng, which Wine 8 lacks. An older function does the same."""
    Path("prng.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    dll = Path("prefix/drive_c/windows/system32/bcryptprimitives.dll")
    if not dll.exists():
        subprocess.run(["x86_64-w64-mingw32-ld", "--shared", "--entry", "0", "-o", dll, "prng.def"], check=True)


def scenario(python: str) -> None:
    subprocess.run(["wine", "winecfg", "-v", "win10"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    add_missing_dll()
    run(python, "-m", "venv", "tool")
    run("tool/Scripts/python.exe", "-m", "pip", "install", "--no-index", "--find-links", "usb", "imprint-setup")

    first, second = tool("--profile", "auto"), tool("--profile", "auto")
    expect("CPU install", (first["device"], builds()) == ("cpu", ["onnxruntime"]), first["reason"]["message"])
    expect("a second run changes nothing", not second["changed"], run(PYTHON, "-m", "pip", "check").decode().strip())
    report = tool("doctor")
    expect("doctor", report["checks"] == {"cpu": "passed"}, report["python"])

    run_a_command()
    application()
    self_tuning()

    gpu = tool("--profile", "gpu")
    expect("swap to the GPU build", builds() == ["onnxruntime_gpu"], builds())
    expect("the missing driver is named", "nvcuda.dll" in gpu["reason"]["message"], gpu["reason"])

    holder = start(PYTHON, "-uc", "import onnxruntime; print(); input(); print(onnxruntime.get_device())")
    assert holder.stdout
    holder.stdout.readline()
    back = tool("--profile", "cpu")
    expect("swap back while a process has the runtime loaded", builds() == ["onnxruntime"], back["warnings"])
    device = holder.communicate(b"\n")[0].strip()
    expect("that process lived on", device == b"GPU", device.decode())
    tool("--profile", "cpu")
    litter = list(Path(APP).glob(".imprint/swap-*"))
    expect("the next run removes the old files", not litter, litter)

    next(Path(APP).glob("Lib/site-packages/nvidia/**/cublasLt64_*.dll")).write_bytes(b"")
    repaired = tool("--profile", "gpu")["warnings"]
    expect("a truncated DLL is repaired", any("Repaired nvidia-cublas" in each for each in repaired), repaired)

    overlay()

    Path("locks").mkdir()
    for lock in Path("usb").glob("*.lock.txt"):
        Path("locks", lock.name).write_text(re.sub(r"nvidia-cublas==.*(\n +--hash.*)+", "", lock.read_text()))
    reason = tool("--profile", "gpu", locks="locks")["reason"]
    expect("a DLL that the lock lacks is named", "cublasLt64_13.dll" in reason["message"], reason)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="python.exe of a Windows Python 3.11")
    parser.add_argument("--bundle", type=Path, help="a bundle for win_amd64 and 3.11; by default one is made")
    arguments = parser.parse_args()
    python = arguments.python.absolute()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.bundle:
            target = ["--platform", "win_amd64", "--python-version", "3.11", "--locks", "shipped"]
            subprocess.run([sys.executable, "-m", "setup_tool", "bundle", folder, *target], check=True)
            sys.exit(subprocess.call(["unshare", "-rn", sys.executable, __file__, python, "--bundle", folder]))
        Path(folder, "usb").symlink_to(arguments.bundle.absolute())
        os.chdir(folder)
        for name in [name for name in os.environ if name.startswith(("PIP_", "PYTHON", "IMPRINT_"))]:
            del os.environ[name]
        os.environ.update(WINEPREFIX=f"{folder}/prefix", WINEDLLOVERRIDES=OVERRIDES, WINEDEBUG="-all", LC_ALL="C.UTF-8")
        os.environ["WINEPATH"] = f"{python.parent};{python.parent / 'Library/bin'}"
        try:
            scenario(str(python))
        finally:
            subprocess.run(["wineserver", "--kill"])


if __name__ == "__main__":
    main()
