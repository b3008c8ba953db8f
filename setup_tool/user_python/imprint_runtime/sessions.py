"""The one wrapper around a program's sessions. What it does to them is up to its policies."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

from . import logs
from .decision import Decision
from .names import CPU, TAKES_NO_NODES
from .records import as_dict

NEVER_TUNED = "_imprint_never_tuned"  # an attribute of the sessions that we make

_policies: list[Policy] = []
# ONNX Runtime's own, once it is wrapped. A program may put others in their place.
_session_class: Any = None
_plain_init: Any = None


class Request:
    """What a program asks of a session. A policy may change `providers`. It is not kept once the session is made."""

    def __init__(self, model: Any, providers: Any, provider_options: Any, options: Any, named: dict[str, Any]) -> None:
        self.model = os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
        self.content = model if isinstance(model, bytes) else None
        self.name = str(self.model or "a model in memory")
        self.options, self.named = options, named  # its SessionOptions, and its other arguments
        self.may_fall_back = named.get("enable_fallback", 1) in (1, "1")
        self._given = providers, provider_options
        self.asked, self._as_asked = _read_providers(providers, provider_options)
        self.is_malformed = self.asked != [name for name, _ in self._as_asked]
        self.providers = list(self._as_asked)  # each name with its options
        self.got: list[str] = []  # what the session lists, once that is known
        self.seconds = 0.0  # that it took to make
        self.tuned: Any = None  # the Setting that it got
        self.is_worth_recording = False  # unasked
        self.due: Any = None  # the provider's Setting that it should have got
        self.entry: dict[str, Any] = {}  # the one that holds for it: with that setting, or to say why it has none
        self.why_not_tuned: str | None = None
        self.default_threads = 0  # that it got, because the process may not use every core
        self.create: Any = None  # ONNX Runtime's way to make it, from SessionOptions and the two of `arguments`

    def make(self, options: Any) -> None:
        """As the program asked, but with these SessionOptions."""
        with logs.at_the_programs_level():
            self.create(options, *self.arguments())

    def arguments(self) -> tuple[Any, Any]:
        """`providers` and `provider_options`. They are the program's own objects, unless a policy changed them."""
        if self.providers == self._as_asked:
            return self._given
        return [(name, options) if options else name for name, options in self.providers] or [CPU], None

    def copied_providers(self) -> list[tuple[str, dict[str, str]]]:
        """As ONNX Runtime reads them: options are text, and of a name that comes twice the first counts."""
        copies: dict[str, dict[str, str]] = {}
        for name, options in self.providers:
            copies.setdefault(str(name), {str(key): str(value) for key, value in as_dict(options).items()})
        return list(copies.items())

    def granted(self) -> list[tuple[str, dict[str, str]]]:
        """The providers that it got, with the options that it gave them."""
        options = dict(self.copied_providers())
        return [(name, options.get(name, {})) for name in self.got]

    @property
    def provider(self) -> str:
        """Where it runs without a tuned setting."""
        return next(name for name in self.got if name != TAKES_NO_NODES)


class Policy:
    def __init__(self, onnxruntime: Any, decision: Decision) -> None:
        self._onnxruntime, self._decision = onnxruntime, decision

    def offered(self, names: list[str]) -> list[str]:
        """Which of these providers `get_available_providers()` shows."""
        return names

    def before(self, request: Request) -> None:
        """Called before a session is made, or given other providers."""

    def make(self, request: Request, session: Any) -> bool:
        """May make the session in ONNX Runtime's place. Returns whether it did."""
        return False

    def after(self, request: Request, session: Any) -> None:
        """Called once it is made."""


def wrap(onnxruntime: Any, policies: list[Policy]) -> None:
    """Applies the policies in their order. With none, nothing is wrapped."""
    _policies[:] = policies
    if policies:
        _wrap_listings(onnxruntime)
        _wrap_class(onnxruntime)


def plain_session(onnxruntime: Any, *arguments: Any, **named: Any) -> Any:
    """A session of our own, to which no policy applies."""
    kind = _session_class or onnxruntime.InferenceSession
    session = kind.__new__(kind)
    vars(session)[NEVER_TUNED] = True
    (_plain_init or kind.__init__)(session, *arguments, **named)
    return session


def keep_stdout_clean(onnxruntime: Any) -> None:
    """A GPU provider that fails makes ONNX Runtime print a banner, which the CPU build would never have printed."""
    module = sys.modules.get(onnxruntime.InferenceSession.__module__)
    if module:
        vars(module)["print"] = logs.print_to_stderr


def _wrap_listings(onnxruntime: Any) -> None:
    list_providers = onnxruntime.get_available_providers
    list_devices: Any = getattr(onnxruntime, "get_ep_devices", None)

    def get_available_providers() -> list[str]:
        return offered(list_providers())

    def get_ep_devices() -> list[Any]:
        return [device for device in list_devices() if offered([device.ep_name])]

    onnxruntime.get_available_providers = named_like(list_providers, get_available_providers)
    if list_devices:
        onnxruntime.get_ep_devices = named_like(list_devices, get_ep_devices)


def named_like(original: Any, function: Any) -> Any:
    """Names the function so that pickle finds it where it now is."""
    function.__module__, function.__doc__ = "onnxruntime", original.__doc__
    function.__qualname__ = function.__name__
    return function


def offered(names: list[str]) -> list[str]:
    """Which of these providers the policies let programs have."""
    for policy in _policies:
        names = policy.offered(names)
    return names


def _wrap_class(onnxruntime: Any) -> None:
    """Its methods are replaced, and not the class, so that subclasses and `isinstance` are not affected."""
    global _session_class, _plain_init
    session_class = onnxruntime.InferenceSession
    create, change, list_providers = session_class.__init__, session_class.set_providers, session_class.get_providers
    if getattr(create, "is_wrapped_by_imprint", False):  # onnxruntime was reloaded
        return
    _session_class, _plain_init = session_class, create

    @wraps(create)
    def init(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **named: Any,
    ) -> None:
        request = Request(path_or_bytes, providers, provider_options, sess_options, named)
        request.create = partial(create, self, path_or_bytes, **named)
        _carry_out(request, self, list_providers)

    def change_with(self: Any, options: Any, providers: Any, provider_options: Any) -> None:
        vars(self)["_sess_options_initial"] = options
        change(self, providers, provider_options)

    @wraps(change)
    def set_providers(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        kept = vars(self)  # ONNX Runtime makes the session anew from these
        model = kept.get("_model_path") or kept.get("_model_bytes")
        named = {"enable_fallback": int(kept.get("_enable_fallback", True))}
        if kept.get("_read_config_from_model"):
            named["read_config_from_model"] = 1
        request = Request(model, providers, provider_options, kept.get("_sess_options_initial"), named)
        request.create = partial(change_with, self)
        _carry_out(request, self, list_providers)

    vars(init)["is_wrapped_by_imprint"] = True
    set_providers.__qualname__ = f"{session_class.__qualname__}.set_providers"  # for pickle; it was a base class's
    session_class.__init__, session_class.set_providers = init, set_providers


def _carry_out(request: Request, session: Any, list_providers: Any) -> None:
    for policy in _policies:
        policy.before(request)
    started = time.perf_counter()
    if not any(policy.make(request, session) for policy in _policies):
        request.make(request.options)
    request.seconds = time.perf_counter() - started
    try:
        request.got = list_providers(session)  # not a subclass's method, whose own __init__ has not ended yet
    except AttributeError:  # a test has replaced the session's insides
        return
    if request.got:
        for policy in _policies:
            policy.after(request, session)


def _read_providers(providers: Any, provider_options: Any) -> tuple[list[str], list[tuple[str, Any]]]:
    """The names that the program meant, and each provider with its options, as ONNX Runtime reads them.

    The two differ for what it would refuse, which is left for it to refuse. It falls back to the CPU then, too.
    """
    if isinstance(providers, str):
        return [providers], []
    if isinstance(providers, (dict, set)):
        return list(providers), []
    if not isinstance(providers, Sequence):
        return [], []
    if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
        provider_options = [None] * len(providers)
    names, pairs = [], []
    for provider, options in zip(providers, provider_options):
        has_options = isinstance(provider, (tuple, list)) and len(provider) > 0
        names.append(provider[0] if has_options else provider)
        is_a_pair = isinstance(provider, tuple) and len(provider) == 2
        pairs.append(provider if is_a_pair else (provider, options))
    return names, pairs
