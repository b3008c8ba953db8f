"""The hook is a guest in every program: it hangs none, prints nothing on stdout, and leaves no trace of itself."""

import json

from .kit.world import finish

# One thread stops in the middle of its first import of a module. The other imports onnxruntime meanwhile.
RACE = """
import _thread, sys, time
module, stopped, finished = sys.argv[1], [], []

def stop_once(event, arguments):
    is_running_it = event == "exec" or (event == "import" and arguments[1])
    if is_running_it and _thread.get_ident() != main and not stopped:
        stopped.append(module)
        time.sleep(0.2)

main = _thread.get_ident()
sys.addaudithook(stop_once)
_thread.start_new_thread(lambda: finished.append(__import__(module)), ())
while not (stopped or finished):
    time.sleep(0.001)
import onnxruntime
while not finished:
    time.sleep(0.001)
print(onnxruntime.GPU)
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
    races = {name: world.start("-c", RACE, name, command=[world.python]) for name in sorted(modules | {"logging"})}
    for name, race in races.items():
        assert finish(race, timeout=120).out == "True\n", name
