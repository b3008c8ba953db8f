"""All that `tune` can give a session. This one value is proposed, measured, stored, reported and applied."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from ..names import CPU
from ..sessions import plain_session

# When a session's idle threads may spin, with the configuration entry for that. By default they always do for a while.
SPINNING = {"in_calls": ("session.force_spinning_stop", "1"), "never": ("session.intra_op.allow_spinning", "0")}


class Setting(NamedTuple):
    """Each field is a key of an entry in `tuned.json`. Its default changes nothing, and is what older entries get."""

    provider: str
    options: dict[str, str] = {}  # noqa: RUF012  (the provider's; never changed)
    rewrites: list[str] = []  # noqa: RUF012  (of `graphs/rewrites`. With any, the session loads a copy of the model)
    cuda_graphs: bool = False
    threads: int = 0  # of its pool on the CPU
    spinning: str = ""  # a key of SPINNING

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> Setting:
        return cls(**{name: entry[name] for name in cls._fields if name in entry})

    def __str__(self) -> str:
        """Such as `CUDA use_tf32=0`."""
        return " ".join([self.provider.replace("ExecutionProvider", ""), *self.details])

    @property
    def details(self) -> list[str]:
        words = [f"{name}={value}" for name, value in self.options.items()]
        for name, default in self._field_defaults.items():
            value = getattr(self, name)
            if name != "options" and value != default:
                words.append(f"{name}={','.join(value) if isinstance(value, list) else value}")
        return words

    @property
    def is_only_providers(self) -> bool:
        """Whether a session's argument `providers` can say all of it."""
        return self == Setting(self.provider, self.options)

    @property
    def has_threads(self) -> bool:
        return bool(self.threads or self.spinning)

    def with_options(self, options: Mapping[str, str]) -> Setting:
        return self._replace(options={**self.options, **options})

    def over(self, own: Setting) -> Setting:
        """The options that a program gives a provider hold too, unless this setting has others."""
        if own.provider != self.provider:
            return self
        return self._replace(options={**own.options, **self.options})

    @property
    def providers(self) -> list[Any]:
        """A session's argument of that name."""
        if self.provider == CPU:
            return [CPU]
        if self.options:
            return [(self.provider, dict(self.options)), CPU]
        return [self.provider, CPU]

    def make_session(self, onnxruntime: Any, model: str | bytes, session_options: Any, named: dict[str, Any]) -> Any:
        """`session_options` is a copy of the program's, to change at will. `named` has its other arguments."""
        session = plain_session(onnxruntime, model, session_options, self.providers, **named)
        if self.provider not in session.get_providers():
            raise RuntimeError(f"{self.provider} did not load")
        return session
