"""The source of the stand-in `onnxruntime`: the real CPU runtime, behind a make-believe CUDA provider.

It fails as the real one was seen to. FAULT is built into a wheel; the STAND_IN_FAULT variable is the machine's.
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
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as _RealSession  # noqa: E402
from onnxruntime.capi.onnxruntime_inference_collection import OrtValue  # noqa: E402, F401

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
cuda_version = "13.0" if GPU else None
preloaded = False


_started_cuda = []  # the process that did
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


def _delay(seconds):
    """Puts the clock forward. A real pause would have to be long to stand out on a busy machine."""
    clock = time.perf_counter
    time.perf_counter = lambda: clock() + seconds


GraphOptimizationLevel, RunOptions, set_seed = _real.GraphOptimizationLevel, _real.RunOptions, _real.set_seed
_severity = [2]


def set_default_logger_severity(level):
    _severity[0] = level
    _real.set_default_logger_severity(level)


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


class IOBinding:
    def __init__(self, session):
        self.session = session._real


class _OnTheGpu:
    """A forked child that frees its parent's memory there hangs or crashes."""

    def __init__(self):
        self._process, self._getpid, self._abort = os.getpid(), os.getpid, os.abort

    def __del__(self):
        if self._process != self._getpid():
            self._abort()


class InferenceSession:
    def __init__(self, path_or_bytes, sess_options=None, providers=None, provider_options=None, enable_fallback=1):
        self._model = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).read_bytes()
        self._source, self._falls_back = path_or_bytes, enable_fallback
        self._settings = sess_options or SessionOptions()
        self._strict = self._settings.forbids_the_cpu and not enable_fallback
        try:
            self._create(providers, provider_options)
        except RuntimeError as error:
            if not enable_fallback:
                raise
            print(f"EP Error {error} when using {providers}")
            self._create([CPU], None)

    def _create(self, providers, provider_options):
        providers = providers or [CPU]
        first = providers[0] if isinstance(providers[0], tuple) else (providers[0], (provider_options or [{}])[0])
        first, self._options = first
        self._seen = set()
        self._fault = os.environ.get("STAND_IN_FAULT") or FAULT
        self._tensorrt = first == TENSORRT and GPU
        if self._tensorrt and not _library("libnvinfer"):
            raise RuntimeError("Please install TensorRT libraries")
        self._plugin = first if first in list(_plugins) else None
        self._cuda = first == CUDA and GPU and bool(_library("libcublas"))
        if first == CUDA and not self._cuda and self._strict:
            raise RuntimeError("[ONNXRuntimeError] : 1 : FAIL : fallback to CPU EP has been explicitly disabled")
        self._memory = np.array([_OnTheGpu() if self._cuda else None])  # like native code, hidden from the collector
        if self._cuda:
            self._start_cuda()
        self._draws_itself = self._cuda or (self._plugin and os.environ.get("STAND_IN_PLUGIN_FAULT") == "draws itself")
        if self._draws_itself:
            set_seed(os.getpid())  # the same seed gives other numbers there than on the CPU
        self._real = _RealSession(self._source, self._settings, providers=[CPU])
        self.get_inputs, self.get_outputs = self._real.get_inputs, self._real.get_outputs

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
        if self._fault == "once":
            marker = Path(os.environ["STAND_IN_MARKER"])
            self._fault = "" if marker.exists() else marker.touch() or "777"
        if self._fault == "lucky":  # CUDA is fast in the first process alone
            marker = Path(os.environ["STAND_IN_MARKER"])
            if not marker.exists():
                marker.write_text(str(os.getpid()))
            if marker.read_text() != str(os.getpid()):
                os.environ["STAND_IN_SLOW"] = CUDA
        if self._fault.isdigit():
            raise RuntimeError(
                f"cuda_call.cc:154 CUDA failure {self._fault}: trouble ; GPU=0 ; hostname=node7 ; line=3"
            )
        if self._fault.startswith("lib"):
            try:
                __import__("ctypes").CDLL(self._fault)
            except OSError:
                raise RuntimeError(f"{self._fault}: cannot open shared object file: No such file") from None
        if self._fault == "hang":
            time.sleep(600)
        if self._fault == "abort":
            os.write(2, "Invalid handle".encode("utf-16"))
            os.abort()

    def set_providers(self, providers=None, provider_options=None):
        self._create(providers, provider_options)

    def get_providers(self):
        if self._tensorrt or self._plugin:
            return [self._plugin or TENSORRT, CPU]
        return [CUDA, CPU] if self._cuda else [CPU]

    def get_provider_graph_assignment_info(self):
        nodes = [node for part in self._real.get_provider_graph_assignment_info() for node in part.get_nodes()]
        on_cpu = ["Det"] if self._draws_itself else ["Det", "RandomNormalLike"]
        return [
            SimpleNamespace(ep_name=CPU if node.op_type in on_cpu else self.get_providers()[0], get_nodes=[node].copy)
            for node in nodes
        ]

    def get_provider_options(self):
        return {provider: {} for provider in InferenceSession.get_providers(self)[:1]} | {CPU: {}}

    def io_binding(self):
        return IOBinding(self)

    def run_with_iobinding(self, binding):
        if binding.session is not self._real:
            raise ValueError("IOBinding must be used with the session that created it.")

    def run(self, output_names, input_feed, run_options=None):
        outputs = self._real.run(output_names, input_feed, run_options)
        self._take_time(input_feed)
        if self._cuda and self._fault == "lost" and self._falls_back:
            self.set_providers([CPU])
        if self._cuda and self._fault == "lost":
            raise RuntimeError("CUDA failure 700: an illegal memory access")
        if self._cuda and _started_cuda != [os.getpid()]:
            os.abort()
        if self._options.get("cudnn_conv_algo_search") == "DEFAULT" and _severity[0] <= 2:
            os.write(2, b"[W:onnxruntime:Default] OP Conv() running in Fallback mode. May be extremely slow.\n")
        if b"Chaos" in self._model and outputs[0].size >= int(os.environ.get("STAND_IN_CHAOS_FROM", 0)):
            return self._chaotic(outputs)
        if self._plugin and (_plugins[self._plugin] == "wrong" or os.environ.get("STAND_IN_PLUGIN_FAULT") == "wrong"):
            return [-output for output in outputs]
        if self._plugin and os.environ.get("STAND_IN_PLUGIN_FAULT") == "full":
            raise RuntimeError("Failed to allocate memory for requested buffer of size 8388608")
        if self._cuda and self._fault == "tf32" and b"Div" in self._model and self._options.get("use_tf32") != "0":
            return [output * 1.1 for output in outputs]
        if self._cuda and self._fault == "argmax" and b"ArgMax" in self._model:
            return [np.where(np.arange(output.size) % 20, output, output + 1) for output in outputs]
        if self._cuda and self._fault == "full" and b"Div" in self._model:
            raise RuntimeError("Failed to allocate memory for requested buffer of size 8388608")
        if self._cuda and b"Conv" in self._model:
            if not _library("libcudnn.so") or self._options.get("enable_cudnn") == "0":
                raise RuntimeError("[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : cuDNN is unavailable or disabled")
            _load_cudnns_parts()
            engines = _library("libcudnn.so").with_name("libcudnn_engines_precompiled.so.9")
            if self._fault == "conv" or not engines.exists() or not engines.read_bytes().startswith(b"good"):
                return [-output for output in outputs]
        if self._cuda and b"AveragePool" in self._model and self._fault == "pool":
            return [np.where(output == output.flat[-1], 8, output) for output in outputs]
        return outputs

    def _chaotic(self, outputs):
        """Any change in rounding gives other values of the same scale. With the fault `loud`, CUDA's are larger."""
        is_optimised = self._settings.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.get_providers() == [CPU] and is_optimised:
            return outputs
        return [-output * (10 if self._cuda and self._fault == "loud" else 1) for output in outputs]

    def _take_time(self, feeds):
        """With the fault `search`, CUDA is slow on each new shape unless cuDNN's search is cut short."""
        if self.get_providers()[0] in os.environ.get("STAND_IN_SLOW", ""):
            _delay(0.5)
        shapes = tuple(np.shape(array) if isinstance(array, np.ndarray) else () for array in feeds.values())
        is_new = shapes not in self._seen
        self._seen.add(shapes)
        if (
            self._cuda
            and self._fault == "search"
            and is_new
            and self._options.get("cudnn_conv_algo_search") != "DEFAULT"
        ):
            _delay(1.5)
