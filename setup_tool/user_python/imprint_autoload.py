"""The start-up hook: sends `import onnxruntime` to the runtime that imprint-setup proved, and loads its libraries.

Every program in the environment runs this file, so it imports nothing that Python has not loaded already.

The finder imports nothing either. Python calls it while holding the global import lock, and an import there deadlocks
with any thread that is importing the same module. So the finder returns a provisional spec, which `imprint_runtime`
completes when it is first used, after the lock is released.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any
else:
    ModuleSpec = type(sys.__spec__)

_PLUGIN = "onnxruntime_ep_"  # how the names of ONNX Runtime's plugins start
_SITE = os.path.dirname(os.path.abspath(__file__))

failures: "list[str]" = []  # for the run or `status` that asks what a program gets


class _Finder:
    def __init__(self) -> None:
        self._searching: set[int] = set()  # threads; a finder that we ask may ask us in turn

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        is_plugin = name.startswith(_PLUGIN) and "." not in name
        if not (name == "onnxruntime" or is_plugin) or _thread.get_ident() in self._searching:
            return None
        spec = self._ask_other_finders(name, None) or self._ask_other_finders(name, _recorded_folders())
        if spec is None:  # a run may have finished its swap between the two questions
            spec = self._ask_other_finders(name, None)
        if type(spec) is ModuleSpec:
            vars(spec)["_imprint_loader"] = spec.loader  # a finder before us may wrap it
            spec.__class__ = _ProvisionalSpec
        return spec

    def find_distributions(self, context: "Any" = None) -> "Any":
        """Only by name and on the default path. A listing that showed the overlay would make pip uninstall from it."""
        name = str(getattr(context, "name", "")).lower().replace("-", "_")
        can_be_in_an_overlay = name == "onnxruntime_gpu" or name.startswith(_PLUGIN)
        if not can_be_in_an_overlay or getattr(context, "path", sys.path) is not sys.path:
            return iter([])
        return iter(_call("find_distributions", name.replace("_", "-")) or [])

    def _ask_other_finders(self, name: str, path: "list[str] | None") -> "Any":
        self._searching.add(_thread.get_ident())
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec"):
                    spec = finder.find_spec(name, path)
                    if spec is not None:
                        return spec
            return None
        finally:
            self._searching.discard(_thread.get_ident())


class _ProvisionalSpec(ModuleSpec):
    """What Python would import without us. The first use makes it a plain spec of the runtime that programs get.

    A program that only checks whether onnxruntime exists pays nothing. One that reads where it lies gets the GPU's
    libraries too, since it may open the runtime's files itself, as onnxruntime-genai does.
    """

    def __getattribute__(self, name: str) -> "Any":
        if _is_under_the_import_lock():
            return object.__getattribute__(self, name)
        object.__setattr__(self, "__class__", ModuleSpec)
        if name != "loader":
            _call("complete", self)
            return getattr(self, name)
        _call("redirect", self)
        loader = self.loader
        self.__class__ = _ProvisionalSpec
        return loader


def _is_under_the_import_lock() -> bool:
    """Whether the caller is another finder, looking at our answer. `_imp.lock_held()` does not say by which thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_load_unlocked":
        if frame.f_code.co_name == "_find_spec":
            return True
        frame = frame.f_back
    return False


def _recorded_folders() -> "list[str]":
    """The overlay or the spare, and the plugins' overlays. For a program that has no other copy."""
    if os.environ.get("IMPRINT_OVERLAY") == "0":
        return []
    folder = _SITE
    for _ in range(4):
        folder = os.path.dirname(folder)
        for name in (".imprint", ".imprint-{}.{}".format(*sys.version_info)):
            if os.path.isdir(os.path.join(folder, name)):
                return _folders_recorded_in(os.path.join(folder, name))
    return []


def _folders_recorded_in(home: str) -> "list[str]":
    """`json` cannot be imported here. These values are plain names, and are read properly before any use."""
    try:
        with open(os.path.join(home, "runtime.json"), "rb") as file:
            record = "".join(file.read().decode(errors="replace").split())
    except OSError:
        return []

    def value(key: str) -> str:
        return record.partition(f'"{key}":"')[2].partition('"')[0]

    folders = [rest.partition('"')[0] for rest in record.split('"folder":"')[1:]]
    if value("overlay"):
        folders.insert(0, value("overlay"))
    elif value("spare") and os.path.isdir(os.path.join(_SITE, value("listed_as"))):
        folders.insert(0, value("spare"))
    return [os.path.join(home, folder) for folder in folders]


def _call(function: str, *arguments: object) -> "Any":
    try:
        # The package and not its module, so that we take their locks in the order in which a program's thread does.
        return getattr(__import__("imprint_runtime").importing, function)(*arguments)
    except Exception as error:  # the import goes on as if we were not here
        if not os.path.exists(__file__):  # uninstalled since this program started
            return None
        failures.append(repr(error))
        if sys.stderr is not None and not getattr(sys.stderr, "closed", False):
            sys.stderr.write(f"imprint-setup's start-up hook failed ({error!r}). Run `imprint-setup update`.\n")
        return None


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
