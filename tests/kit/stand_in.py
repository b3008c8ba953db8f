"""The source of the stand-in `onnxruntime`: the real CPU runtime, behind a make-believe CUDA provider.

It fails as the real one was seen to. FAULT is built into a wheel; the STAND_IN_FAULT variable is the machine's.
STAND_IN_ANSWER is an expression for what CUDA makes of each right output `y`, given `feeds` and its `options`.
It may call `delay(seconds)`. STAND_IN_THREADS is one for a call's seconds and processor seconds on the CPU, given its
session's `threads`, whether those spin `in_calls` and `between` them, and how many `sessions` are alive.
Only the native session is replaced, so the Python API around it is ONNX Runtime's own.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SITE, GPU, __version__, FAULT = "", False, "", ""  # replaced when the wheel is made

if FAULT == "import":
    raise ImportError("this build cannot be imported")
if FAULT == "links" and "libcudart.so.13" not in Path("/proc/self/maps").read_text():
    raise ImportError("libcudart.so.13: cannot open shared object file: No such file or directory")

_HERE = Path(__file__).parent
__path__.append(os.path.join(SITE, "onnxruntime"))  # noqa: F821

from onnxruntime.capi import _pybind_state as _real  # noqa: E402
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, IOBinding, OrtValue  # noqa: E402, F401

from . import stand_in_driver as _driver  # noqa: E402

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
_SHRINK = "memory.enable_memory_arena_shrinkage"
cuda_version = "13.0" if GPU else None
preloaded = False


_started_cuda = []  # the process that did
_alive = __import__("weakref").WeakSet()  # sessions
_plugins = {}  # by provider: its fault


def get_available_providers():
    return [*([TENSORRT, CUDA] if GPU else []), CPU, *_plugins]


def register_execution_provider_library(registration_name, library_path):
    """A stand-in plugin's library holds its provider's name, and its fault."""
    provider, _, fault = Path(library_path).read_text().partition(" ")
    if provider in _plugins:
        raise RuntimeError("registered twice")
    _plugins[provider] = fault


def unregister_execution_provider_library(registration_name):
    _plugins.clear()


def get_ep_devices():
    return [SimpleNamespace(ep_name=name) for name in get_available_providers()]


def _library(name):
    """On Linux, only one that has really been loaded."""
    if sys.platform == "linux":
        mapped = [
            Path(line[line.index("/") :])
            for line in Path("/proc/self/maps").read_text("utf-8").splitlines()
            if "/" in line
        ]
        return next((path for path in mapped if path.name.startswith(name)), None)
    return next((path for site in [*sys.path, _HERE.parent] for path in Path(site).glob(f"nvidia/*/lib/{name}*")), None)


def _load_cudnns_parts():
    """As the real one does at the first Conv. Parts of two copies do not work together."""
    part = _library("libcudnn.so").with_name("libcudnn_cnn.so.9")
    if sys.platform == "linux" and part.exists():
        __import__("ctypes").CDLL(str(part))
        if _library("libcudnn_graph").parent != part.parent:
            raise RuntimeError("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED")


def preload_dlls(cuda=True, cudnn=True, directory=None):
    global preloaded
    preloaded = True
    for path in Path(directory).glob("libcu*.so.*") if directory and sys.platform == "linux" else ():
        if "engines" not in path.name:
            __import__("ctypes").CDLL(str(path))
    print("a banner on stdout")
    if GPU and not _library("libcublas"):
        print("Failed to load libcublas.so.13: libcublas.so.13: cannot open shared object file: No such file")
    if real := os.environ.get("STAND_IN_LOADS"):
        __import__("ctypes").CDLL(real)


if FAULT == "old":
    del preload_dlls


_clock, _burnt = __import__("_thread")._local(), []


def _delay(seconds):
    """Puts this thread's clock forward. Nothing else does, so a busy machine changes no measurement."""
    _clock.now = getattr(_clock, "now", 0) + seconds


def _perf_counter():
    _delay(2**-20)
    return _clock.now


time.perf_counter, time.process_time = _perf_counter, lambda: sum(_burnt)
GraphOptimizationLevel, RunOptions, set_seed = _real.GraphOptimizationLevel, _real.RunOptions, _real.set_seed
set_global_thread_pool_sizes, ExecutionMode = _real.set_global_thread_pool_sizes, _real.ExecutionMode
_set_seed, _RealSession, _severity = _real.set_seed, _real.InferenceSession, [2]


def set_default_logger_severity(level):
    _severity[0] = level
    _real.set_default_logger_severity(level)


def set_default_logger_callback(callback, severity=2):
    if callback:
        _severity[0] = severity
    _real.set_default_logger_callback(callback, severity)


class SessionOptions(_real.SessionOptions):
    """The real runtime must not see the entry that forbids the CPU."""

    forbids_the_cpu = False

    def register_custom_ops_library(self, path):
        """No test has one."""

    def add_session_config_entry(self, name, value):
        if name == "session.disable_cpu_ep_fallback":
            self.forbids_the_cpu = True
        else:
            super().add_session_config_entry(name, value)


class _OnTheGpu:
    """A forked child that frees its parent's memory there hangs or crashes."""

    def __init__(self):
        self._process, self._getpid, self._abort = os.getpid(), os.getpid, os.abort

    def __del__(self):
        if self._process != self._getpid():
            self._abort()


def _entry_of(options, key):
    try:
        is_a_sessions = hasattr(options, "get_session_config_entry")
        return options.get_session_config_entry(key) if is_a_sessions else options.get_run_config_entry(key)
    except (AttributeError, RuntimeError):
        return ""


class _NativeSession(_RealSession):
    def __init__(self, settings, source, is_path, *more):
        super().__init__(settings, source, is_path, *more)
        self._model = Path(source).read_bytes() if is_path else source
        self._is_strict = getattr(settings, "forbids_the_cpu", False)
        _alive.add(self)

    def initialize_session(self, providers, provider_options, disabled_optimizers):
        for name in providers:
            if name not in (*get_available_providers(), *_real.get_all_providers()):
                raise RuntimeError(f"Unknown Provider Type: {name}")
        if TENSORRT in providers and GPU and not _library("libnvinfer"):
            raise RuntimeError("Please install TensorRT libraries")
        self._granted = {}
        for name, options in zip(providers, provider_options, strict=True):
            if name in get_available_providers() and (name != CUDA or _library("libcublas")):
                self._granted[name] = options
        self._granted.setdefault(CPU, {})
        if CUDA in providers and CUDA not in self._granted and self._is_strict:
            raise RuntimeError("[ONNXRuntimeError] : 1 : FAIL : fallback to CPU EP has been explicitly disabled")
        self._provider, self.options = next(iter(self._granted.items()))
        self._seen = set()
        self.fault = os.environ.get("STAND_IN_FAULT") or FAULT
        self._plugin = self._provider if self._provider in _plugins else None
        self._cuda = self._provider == CUDA
        self._memory = np.array([_OnTheGpu() if self._cuda else None])  # like native code, hidden from the collector
        self.arena = _driver.Arena(self._model)
        if self._cuda:
            _driver.wait_for_the_gpu()
            self._start_cuda()
            if b"Random" in self._model:
                _set_seed(os.getpid())  # the same seed gives other numbers there than on the CPU
        super().initialize_session([CPU], [{}], disabled_optimizers)

    def _start_cuda(self):
        if log := os.environ.get("STAND_IN_LOG"):
            Path(log).write_text(f"{os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
        if _started_cuda not in ([], [os.getpid()]):
            raise RuntimeError("CUDA failure 3: initialization error")
        if not _started_cuda:
            _started_cuda.append(os.getpid())
            _delay(float(os.environ.get("STAND_IN_START", 0)))
        if memory := os.environ.get("STAND_IN_MEMORY"):  # the MiB that `nvidia-smi` is to show, and for which process
            Path(memory).write_text(f"{os.getpid()} 800")
        if self.fault == "once":
            marker = Path(os.environ["STAND_IN_MARKER"])
            self.fault = "" if marker.exists() else marker.touch() or "777"
        if self.fault.isdigit():
            raise RuntimeError(f"cuda_call.cc:154 CUDA failure {self.fault}: trouble ; GPU=0 ; hostname=node7 ; line=3")
        if self.fault.startswith("lib"):
            try:
                __import__("ctypes").CDLL(self.fault)
            except OSError:
                raise RuntimeError(f"{self.fault}: cannot open shared object file: No such file") from None
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "kill":
            os.kill(os.getpid(), 9)
        if self.fault == "abort":
            os.write(2, "Invalid handle".encode("utf-16"))
            os.abort()

    def get_providers(self):
        return list(self._granted)

    def get_provider_options(self):
        return dict(self._granted)

    @property
    def input_meminfos(self):
        """A kernel reads its operand `shape` on the CPU."""
        on_gpu = [self._cuda and each.name != "shape" for each in self.inputs_meta]
        return [SimpleNamespace(name="Cuda" if is_there else "Cpu") for is_there in on_gpu]

    @property
    def output_meminfos(self):
        return [SimpleNamespace(name="Cuda" if self._cuda else "Cpu") for _ in self.outputs_meta]

    def replay(self, names, feeds):
        """As a CUDA graph does it."""
        outputs = self._compute(names, feeds, None)
        return [-y for y in outputs] if self.fault == "graph" else outputs

    def get_provider_graph_assignment_info(self):
        nodes = [node for part in super().get_provider_graph_assignment_info() for node in part.get_nodes()]
        return [
            SimpleNamespace(ep_name=CPU if node.op_type == "Det" else self._provider, get_nodes=[node].copy)
            for node in nodes
        ]

    def run(self, names, feeds, run_options):
        if self._cuda and _started_cuda != [os.getpid()]:
            os.abort()
        if "gpu" in _entry_of(run_options, _SHRINK):
            if CUDA not in self._granted:
                raise _real.InvalidArgument("Did not find an arena based allocator for the arena shrink list: gpu:0")
            self.arena.shrink()
            is_cancelled, run_options = run_options.terminate, _real.RunOptions()
            run_options.terminate = is_cancelled
        if self._cuda and not (run_options and run_options.terminate):
            self.arena.make_room_for(feeds, self.options)
        outputs = self._compute(names, feeds, run_options)
        self._take_time(feeds)
        self._fail()
        return [y if "guard" in name else self._answer(y, feeds) for name, y in zip(names, outputs, strict=True)]

    def _compute(self, names, feeds, run_options):
        try:
            return super().run(names, feeds, run_options)
        except _real.InvalidArgument as error:
            if self._provider == CPU or "out of data bounds" not in str(error):
                raise
            return self._with_any_index_allowed().run(names, feeds, None)

    def _with_any_index_allowed(self):
        """A GPU answers an index that is out of range, with no error."""
        sys.path.append(SITE)
        import onnx

        model = onnx.load_from_string(self._model)
        for place, node in reversed(list(enumerate(model.graph.node))):
            if node.op_type == "Gather":
                zeros = onnx.helper.make_node("Sub", [node.input[1]] * 2, [f"zeros{place}"])
                node.input[1] = zeros.output[0]
                model.graph.node.insert(place, zeros)
        session = _RealSession(self.session_options, model.SerializeToString(), False, False)
        session.initialize_session([CPU], [{}], set())
        return session

    def _fail(self):
        if self.options.get("cudnn_conv_algo_search") == "DEFAULT" and _severity[0] <= 2:
            os.write(2, b"[W:onnxruntime:Default] OP Conv() running in Fallback mode. May be extremely slow.\n")
        if self._cuda and self.fault == "lost":
            raise _real.EPFail("CUDA failure 700: an illegal memory access")
        is_full = self._cuda and "full" in (self.fault, os.environ.get("STAND_IN_FAULT")) and b"Div" in self._model
        if is_full or (self._plugin and os.environ.get("STAND_IN_PLUGIN_FAULT") == "full"):
            raise RuntimeError("Failed to allocate memory for requested buffer of size 8388608")
        if self._cuda and b"Conv" in self._model:
            if not _library("libcudnn.so") or self.options.get("enable_cudnn") == "0":
                raise RuntimeError("[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : cuDNN is unavailable or disabled")
            _load_cudnns_parts()

    def _answer(self, y, feeds):
        if self._plugin and "wrong" in (_plugins[self._plugin], os.environ.get("STAND_IN_PLUGIN_FAULT")):
            return -y
        if not self._cuda:
            return y
        if "STAND_IN_ANSWER" in os.environ and b"producer" in self._model:  # which the smoke test's models do not name
            names = {"np": np, "y": y, "feeds": feeds, "options": self.options, "delay": _delay}
            return np.asarray(eval(os.environ["STAND_IN_ANSWER"], names), y.dtype)
        if self.fault == "tf32" and b"Div" in self._model and self.options.get("use_tf32") != "0":
            return y * 1.1
        if b"Conv" in self._model:
            engines = _library("libcudnn.so").with_name("libcudnn_engines_precompiled.so.9")
            if self.fault == "conv" or not engines.exists() or not engines.read_bytes().startswith(b"good"):
                return -y
        if b"AveragePool" in self._model and self.fault == "pool":
            return np.where(y == y.flat[-1], 8, y)
        return y

    def _take_time(self, feeds):
        """With the fault `search`, CUDA is slow on each new shape unless cuDNN's search is cut short.

        With `plans`, it is slow on each in any case, if the model has a convolution. STAND_IN_LAUNCHES is the seconds
        that a call on CUDA takes without a graph.
        """
        if self._provider in os.environ.get("STAND_IN_SLOW", ""):
            _delay(0.5)
        if self._provider == CPU and "STAND_IN_THREADS" in os.environ:
            options = self.session_options
            in_calls = _entry_of(options, "session.intra_op.allow_spinning") != "0"
            between = in_calls and _entry_of(options, "session.force_spinning_stop") != "1"
            names = {"threads": options.intra_op_num_threads, "in_calls": in_calls, "between": between}
            seconds, burnt = eval(os.environ["STAND_IN_THREADS"], {**names, "sessions": len(_alive)})
            _delay(seconds)
            _burnt.append(burnt)
        shapes = tuple(np.shape(array) if isinstance(array, np.ndarray) else () for array in feeds.values())
        if self._cuda:
            _delay(float(os.environ.get("STAND_IN_LAUNCHES", 0)))
        is_new = shapes not in self._seen
        self._seen.add(shapes)
        if self._cuda and self.fault == "plans" and is_new and b"Conv" in self._model:
            _delay(1.5)
        if self._cuda and self.fault == "search" and is_new and self.options.get("cudnn_conv_algo_search") != "DEFAULT":
            _delay(1.5)


_real.InferenceSession, _real.get_available_providers = _NativeSession, get_available_providers
_real.register_tensorrt_plugins_as_custom_ops = lambda *_: None
