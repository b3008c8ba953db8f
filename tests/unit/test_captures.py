"""Which loaded libraries keep a program with threads from capturing graphs."""

import subprocess
import sys
from pathlib import Path

import numpy.fft._pocketfft_umath
import pytest

from ..kit.world import ROOT, linux_only

PROGRAM = """
import ctypes, os, sys, threading
from setup_tool.user_python.imprint_runtime.tuned import captures
threading.Thread(target=threading.Event().wait, daemon=True).start()
ctypes.CDLL(sys.argv[1])
if sys.argv[2] == "True":
    os.remove(sys.argv[1])
looks = []
sys.addaudithook(lambda event, arguments: event == "open" and looks.append(arguments[0]))
for _ in range(3):
    with captures.alone_on_the_gpu() as is_alone:
        pass
print(is_alone, looks.count("/proc/self/maps"))
"""


@linux_only
@pytest.mark.parametrize(
    ("name", "is_deleted", "may_capture"),
    [
        ("libcublas.so.13", False, True),
        ("libnvinfer.so.10", False, False),
        ("libonnxruntime-genai-cuda.so", False, False),
        ("libtorch_cuda.so", True, False),
    ],
)
def test_another_library_that_can_wait_stops_captures_and_is_looked_for_once(tmp_path, name, is_deleted, may_capture):
    (tmp_path / name).write_bytes(Path(numpy.fft._pocketfft_umath.__file__).read_bytes() + b"cudaDeviceSynchronize")
    command = [sys.executable, "-c", PROGRAM, tmp_path / name, str(is_deleted)]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == ("True 3\n" if may_capture else "False 1\n")
