"""The one wrapper around a program's sessions. What it does to them is up to its policies."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from functools import partial, wraps

from .names import CPU
from .output import print_to_stderr

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The ways in which a program manages the memory, or the threads, of a call. The first is a class, and no method.
OWN_MEMORY = ("IOBinding", "run_with_iobinding", "run_with_ortvaluevector", "run_async")
LISTINGS = ("get_providers", "get_provider_options")
_INTERCEPTED = ("run", "run_with_ort_values", *LISTINGS, *OWN_MEMORY[1:])
_REQUEST, _INTERCEPTORS = "_imprint_request", "_imprint_interceptors"  # attributes of a session

_policies: list[Policy] = []


class NotPickled:
    """For our attributes of a session. A subclass may pickle its `__dict__`, and then gets an empty tuple for each."""

    def __reduce__(self) -> Any:
        return tuple, ()


class _Interceptors(NotPickled, list):  # type: ignore[type-arg]
    pass


class Request(NotPickled):
    """What a program asks of a session. A policy may change `providers`."""

    def __init__(self, model: Any, providers: Any, provider_options: Any, options: Any, named: dict[str, Any]) -> None:
        self.model = os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
        self.source = _source_of(model)
        self.options, self.named = options, named  # its SessionOptions, and its other arguments
        self._given = providers, provider_options
        self._as_asked = _with_options(providers, provider_options)
        self.asked = _names_in(providers)
        self.is_malformed = self.asked != [name for name, _ in self._as_asked]
        self.providers = list(self._as_asked)  # each name with its options
        self.got: list[str] = []  # once the session has them
        self.seconds = 0.0  # that this took
        self.tuned: dict[str, Any] | None = None  # the entry of tuned.json that it got
        self.why_not_tuned: str | None = None  # although its model has an entry

    @property
    def name(self) -> str:
        return str(self.model or "a model in memory")

    def arguments(self) -> tuple[Any, Any]:
        """`providers` and `provider_options`. They are the program's own objects, unless a policy changed them."""
        if self.providers == self._as_asked:
            return self._given
        return [(name, options) if options else name for name, options in self.providers] or [CPU], None


class Policy:
    intercepts_calls = False  # whether it uses `intercept`

    def offered(self, names: list[str]) -> list[str]:
        """Which of these providers `get_available_providers()` shows."""
        return names

    def before(self, request: Request) -> None:
        """Called before a session is made, or given other providers."""

    def make(self, request: Request, session: Any, make: Any) -> bool:
        """May give the session its providers, with `make(providers, provider_options)`. Returns whether it did."""
        return False

    def after(self, request: Request, session: Any) -> None:
        """Called once it has them."""


def wrap(onnxruntime: Any, policies: list[Policy]) -> None:
    """Applies the policies in their order. With none, nothing is wrapped."""
    _policies[:] = policies
    if policies:
        _wrap_listings(onnxruntime)
        _wrap_class(onnxruntime)


def intercept(session: Any, interceptor: Any) -> None:
    """Sends the session's calls to `interceptor(name, proceed, session, ...)`, until it is given other providers."""
    vars(session)[_INTERCEPTORS] = _Interceptors([*vars(session).get(_INTERCEPTORS, ()), interceptor])


def is_offered(provider: str) -> bool:
    """Whether the policies let programs have it."""
    return provider in _offered([provider])


def keep_stdout_clean(onnxruntime: Any) -> None:
    """A GPU provider that fails makes ONNX Runtime print a banner, which the CPU build would never have printed."""
    module = sys.modules.get(onnxruntime.InferenceSession.__module__)
    if module:
        vars(module)["print"] = print_to_stderr


def _wrap_listings(onnxruntime: Any) -> None:
    list_providers = onnxruntime.get_available_providers
    list_devices = getattr(onnxruntime, "get_ep_devices", None)

    def get_available_providers() -> list[str]:
        return _offered(list_providers())

    def get_ep_devices() -> list[Any]:
        devices = list_devices() if list_devices else []
        offered = _offered([device.ep_name for device in devices])
        return [device for device in devices if device.ep_name in offered]

    onnxruntime.get_available_providers = named_like(list_providers, get_available_providers)
    if list_devices:
        onnxruntime.get_ep_devices = named_like(list_devices, get_ep_devices)


def named_like(original: Any, function: Any) -> Any:
    """Names the function so that pickle finds it where it now is."""
    function.__module__, function.__doc__ = "onnxruntime", original.__doc__
    function.__qualname__ = function.__name__
    return function


def _offered(names: list[str]) -> list[str]:
    for policy in _policies:
        names = policy.offered(names)
    return names


def _wrap_class(onnxruntime: Any) -> None:
    """Its methods are replaced, and not the class, so that subclasses and `isinstance` are not affected."""
    session_class = onnxruntime.InferenceSession
    create, change, list_providers = session_class.__init__, session_class.set_providers, session_class.get_providers
    if getattr(create, "is_wrapped_by_imprint", False):  # onnxruntime was reloaded
        return

    @wraps(create)
    def init(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *more: Any,
        **named: Any,
    ) -> None:
        def make(*arguments: Any, **changes: Any) -> None:
            create(self, path_or_bytes, sess_options, *arguments, *more, **{**named, **changes})

        _carry_out(Request(path_or_bytes, providers, provider_options, sess_options, named), self, make, list_providers)

    @wraps(change)
    def set_providers(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        earlier = vars(self).get(_REQUEST) or Request(getattr(self, "_model_path", None), None, None, None, {})
        request = Request(earlier.source, providers, provider_options, earlier.options, earlier.named)
        request.model = earlier.model
        _carry_out(request, self, lambda *arguments, **_: change(self, *arguments), list_providers)

    vars(init)["is_wrapped_by_imprint"] = True
    set_providers.__qualname__ = f"{session_class.__qualname__}.set_providers"  # for pickle; it was a base class's
    session_class.__init__, session_class.set_providers = init, set_providers
    if any(policy.intercepts_calls for policy in _policies):
        for name in _INTERCEPTED:
            if hasattr(session_class, name):
                setattr(session_class, name, _intercepted(session_class, name))
        if hasattr(onnxruntime, "IOBinding"):
            _intercept_binding(onnxruntime.IOBinding)


def _intercept_binding(binding_class: Any) -> None:
    """A binding belongs to the native session that it was made for, so the interceptors must hear of it before."""
    create = binding_class.__init__

    @wraps(create)
    def init(self: Any, session: Any, *arguments: Any, **named: Any) -> None:
        _through_interceptors(session, "IOBinding", partial(create, self))(session, *arguments, **named)

    binding_class.__init__ = init


def _intercepted(session_class: Any, name: str) -> Any:
    method = getattr(session_class, name)

    @wraps(method)
    def intercepted(self: Any, *arguments: Any, **named: Any) -> Any:
        return _through_interceptors(self, name, method)(self, *arguments, **named)

    intercepted.__qualname__ = f"{session_class.__qualname__}.{name}"
    return intercepted


def _through_interceptors(session: Any, name: str, function: Any) -> Any:
    for interceptor in getattr(session, "__dict__", {}).get(_INTERCEPTORS, ()):
        function = partial(interceptor, name, function)
    return function


def _carry_out(request: Request, session: Any, give_providers: Any, list_providers: Any) -> None:
    def make(*arguments: Any, **changes: Any) -> None:
        started = time.perf_counter()
        give_providers(*arguments, **changes)
        request.seconds = time.perf_counter() - started
        try:
            request.got = list_providers(session)  # not a subclass's method, whose own __init__ has not ended yet
        except AttributeError:  # a test has replaced the session's insides
            request.got = []

    if any(policy.intercepts_calls for policy in _policies):
        vars(session).update({_REQUEST: request, _INTERCEPTORS: ()})
    for policy in _policies:
        policy.before(request)
    if not any(policy.make(request, session, make) for policy in _policies):
        make(*request.arguments())
    if request.got:
        for policy in _policies:
            policy.after(request, session)


def _source_of(model: Any) -> str | bytes:
    """The model's bytes, or a path that holds when the program changes its folder. Empty for what is neither."""
    if isinstance(model, bytes):
        return model
    try:
        path = os.fsdecode(model)
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    except (TypeError, OSError):
        return ""


def _names_in(providers: Any) -> list[str]:
    """The providers' names, also where they are not given as ONNX Runtime wants them.

    It falls back to the CPU then, too.
    """
    if isinstance(providers, str):
        return [providers]
    names = []
    for provider in providers if isinstance(providers, (Sequence, dict, set)) else ():
        has_options = isinstance(provider, (tuple, list)) and len(provider) > 0
        names.append(provider[0] if has_options else provider)
    return names


def _with_options(providers: Any, provider_options: Any) -> list[tuple[str, Any]]:
    """Each provider's name and options. What ONNX Runtime would refuse is left for it to refuse."""
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        return []
    if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
        provider_options = [None] * len(providers)
    pairs = []
    for provider, options in zip(providers, provider_options):
        if isinstance(provider, tuple) and len(provider) == 2:
            pairs.append((provider[0], provider[1]))
        else:
            pairs.append((provider, options))
    return pairs
