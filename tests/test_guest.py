"""The hook is a guest in every program: it hangs none, prints nothing on stdout, and leaves no trace of itself."""

import json
import shutil
import subprocess

import pytest

from .kit.world import GTX, ON_CPU, RTX, finish, linux_only

# One thread stops in the middle of its first import of a module. The other imports onnxruntime meanwhile.
RACE = """
import _thread, sys, time
module, stopped, finished = sys.argv[1], [], []

def stop_once(frame, event, argument):
    if frame.f_code.co_name == "_load_unlocked" and not stopped:  # it holds the module's lock
        stopped.append(module)
        time.sleep(0.2)

def import_slowly():
    sys.setprofile(stop_once)
    try:
        __import__(module)
        finished.append("imported")
    except Exception as error:
        finished.append(repr(error))

_thread.start_new_thread(import_slowly, ())
while not (stopped or finished):
    time.sleep(0.001)
import onnxruntime
while not finished:
    time.sleep(0.001)
print(onnxruntime.GPU, *finished)
"""
IMPORTED_BY_THE_HOOK = """
import _imp, sys
imported, under_the_lock = [], []

def note(event, arguments):
    if event == "import":
        (under_the_lock if _imp.lock_held() else imported).append(arguments[0])

class Watcher:
    "Looks at each spec from inside its own find_spec, as tracers do."
    def find_spec(self, name, path=None, target=None):
        spec = sys.meta_path[1].find_spec(name, path)
        if spec:
            spec.origin, spec.loader
        return spec

sys.meta_path.insert(0, Watcher())
sys.addaudithook(note)
import importlib.util
del imported[:]
importlib.util.find_spec("onnxruntime").origin
reply = {"imported": imported[:]}
import onnxruntime, json
print(json.dumps({**reply, "under_the_lock": under_the_lock, "is_gpu_build": onnxruntime.GPU}))
"""


def test_the_import_does_not_deadlock_with_a_thread_that_imports_what_the_hook_uses(world):
    world.run("--placement", "overlay")
    seen = json.loads(world.program(IMPORTED_BY_THE_HOOK).out)
    assert seen["under_the_lock"] == []
    assert seen["is_gpu_build"]
    assert "json" in seen["imported"]
    modules = {name for name in seen["imported"] if "." not in name and not name.startswith("_")}
    races = {
        name: world.start("-c", RACE, name, command=[world.python])
        for name in sorted(modules | {"logging", "imprint_runtime"})
    }
    for name, race in races.items():
        assert finish(race, timeout=120).out == "True imported\n", name


def test_the_spec_and_the_metadata_are_as_without_the_hook(world):
    world.run("--placement", "overlay")
    run = world.program(
        "import importlib.machinery as machinery, importlib.metadata as metadata, importlib.util, pickle\n"
        "before = pickle.loads(pickle.dumps(importlib.util.find_spec('onnxruntime')))\n"
        "import onnxruntime\n"
        "spec = pickle.loads(pickle.dumps(onnxruntime.__spec__))\n"
        "assert before.origin == spec.origin == onnxruntime.__file__\n"
        "assert type(onnxruntime.__spec__) is machinery.ModuleSpec\n"
        "assert onnxruntime.__loader__ == machinery.SourceFileLoader('onnxruntime', onnxruntime.__file__)\n"
        "assert list(metadata.distributions(name='onnxruntime-gpu', path=['bin'])) == []\n"
        "assert metadata.version('onnxruntime-gpu') == '1.32.0'\n"
        "importlib.reload(onnxruntime)\n"
        "assert onnxruntime.get_available_providers()[0] == onnxruntime.CUDA"
    )
    assert run.code == 0, run.err


@linux_only
def test_the_libraries_are_loaded_for_a_package_that_opens_the_runtimes_files_and_not_for_a_mere_check(world):
    world.run("--placement", "overlay")
    loaded = "print('libcublas' in open('/proc/self/maps').read())"
    look_up = "import importlib.util; spec = importlib.util.find_spec('onnxruntime')"
    assert world.program(f"{look_up}; assert spec and spec.loader; {loaded}").out == "False\n"
    (world.site / "extension.py").write_text(f"{look_up}; print(spec.submodule_search_locations[0])")
    assert world.program(f"import extension; {loaded}").out == f"{world.overlay / 'onnxruntime'}\nTrue\n"


def test_with_no_runtime_to_give_it_is_absent_as_without_the_hook(world):
    world.run("--placement", "overlay")
    world.pip("uninstall", "-y", "onnxruntime")
    shutil.rmtree(world.site / "onnxruntime", ignore_errors=True)
    is_there = "import importlib.util as u; print(u.find_spec('onnxruntime') is not None)"
    assert world.program(is_there).out == "True\n"
    assert world.program(is_there, IMPRINT_OVERLAY="0").out == "False\n"
    (world.overlay / "onnxruntime/capi/libonnxruntime.so").write_text("cut short")
    run = world.program("try: import onnxruntime\nexcept ModuleNotFoundError as error: print(error.name)")
    assert run.out == "onnxruntime\n"
    assert "files of its runtime are missing or changed" in run.err


def test_a_gpu_that_fails_in_a_program_prints_nothing_on_its_stdout(world):
    world.run()
    assert world.gets(STAND_IN_FAULT="2") == ON_CPU  # which reads all of stdout as JSON


def test_the_hook_is_compiled_for_programs_that_may_not_write_bytecode(world):
    world.run(PYTHONDONTWRITEBYTECODE=1)
    compiled = {path.name.partition(".")[0] for path in world.site.glob("imprint_runtime/**/*.pyc")}
    assert compiled == {path.stem for path in world.site.glob("imprint_runtime/**/*.py")}


# CUDA numbers the GTX 0 and the RTX 1. Each process that starts CUDA notes its number.
DRIVER_LIBRARY = """
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int cuInit(int flags) { FILE *log = fopen("started", "a"); fprintf(log, "%d\\n", getpid()); return fclose(log); }
int cuDeviceGetCount(int *n) { *n = 2; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, device ? "RTX" : "GTX"); return 0; }
int cuDeviceGetUuid(char *uuid, int device) {
    memset(uuid, device ? 0x11 : 0xaa, 16);
    return 0;
}
"""


@linux_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_providers_starts_no_cuda_and_names_a_device_only_among_different_cards(world):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", world.bin / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER_LIBRARY, text=True, check=True)
    world.env["LD_LIBRARY_PATH"] = str(world.bin)
    started = world.folder / "started"
    ask = "import imprint_runtime, json, os; print(json.dumps([os.getpid(), imprint_runtime.providers()[0]]))"

    world.set_driver(gpus=[RTX, RTX.replace("GPU-0", "GPU-1")])
    world.run()
    started.unlink(missing_ok=True)  # by the smoke test's child
    assert json.loads(world.program(ask, CUDA_VISIBLE_DEVICES="1,0").out)[1] == "CUDAExecutionProvider"
    assert not started.exists()

    world.set_driver(gpus=[GTX, RTX.replace(RTX.split(",")[0], "GPU-11111111-1111-1111-1111-111111111111")])
    world.run("--retry-gpu")
    process, provider = json.loads(world.program(ask).out)
    assert provider == ["CUDAExecutionProvider", {"device_id": 1}]
    assert str(process) not in started.read_text().split()
