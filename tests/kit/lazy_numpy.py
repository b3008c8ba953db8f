"""The source of the stand-in `numpy`: the real one that the tests run with, of which only the core is loaded at once.

Thousands of short programs import it, and the rest of numpy would be a quarter of their time. It is loaded when one
of its names is first used.
"""

import gc
import importlib
import sys
from _thread import RLock
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType

SITE = ""  # replaced when the wheel is made

_loading = RLock()


def _not_yet_run(name, folders):
    sys.modules[name] = module_from_spec(PathFinder.find_spec(name, folders))
    return sys.modules[name]


def _after_loading_the_rest(package, name):
    with _loading:
        if "__path__" not in vars(numpy):
            for each in (lib, numpy):
                each.__path__ = each.__spec__.submodule_search_locations
            for each in (lib, numpy):
                each.__spec__.loader.exec_module(each)
    if name in vars(package):
        return vars(package)[name]
    if isinstance(package.__getattr__, partial):  # numpy itself is asking, and has not yet defined its own
        raise AttributeError(name)
    return getattr(package, name)


gc.disable()  # looking for garbage among numpy's objects, now and at exit, is a quarter of a small program's time
for _docstrings in ("numpy._core._add_newdocs", "numpy._core._add_newdocs_scalars"):
    sys.modules[_docstrings] = ModuleType(_docstrings)
numpy = _not_yet_run("numpy", [SITE])
numpy._NoValue = importlib.import_module("numpy._globals")._NoValue
importlib.import_module("numpy._distributor_init")
_core = importlib.import_module("numpy._core")
vars(numpy).update({name: getattr(_core, name) for name in _core.__all__})
numpy.__version__ = importlib.import_module("numpy.version").__version__
lib = numpy.lib = _not_yet_run("numpy.lib", numpy.__path__)
lib.NumpyVersion = importlib.import_module("numpy.lib._version").NumpyVersion  # for the runtime
importlib.import_module("numpy.lib.stride_tricks")  # for the smoke test
numpy.iterable = lambda value: hasattr(value, "__iter__")  # for that module, until the rest brings the real one
for _package in (lib, numpy):
    del _package.__path__  # so that importing a submodule asks for it
    _package.__getattr__ = partial(_after_loading_the_rest, _package)
gc.freeze()
gc.enable()
