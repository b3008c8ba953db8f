"""The files that we keep. Other programs and other releases write some of them too, so unknown keys survive."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from pydantic import ConfigDict

from ..options import Placement
from ..user_python.imprint_runtime.tuned.setting import Setting
from .base import Document, Model, about


class Stored(Document):
    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class Key:
    """What a verdict is about. A value that could not be read is null, and equals null."""

    gpu: str | None = None
    driver: str | None = None
    cuda: str | None = None
    python: str | None = None
    runtime: str | None = None

    def differences(self, other: "Key") -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) != getattr(other, field.name)]


class Verdict(Model):
    """The result of one smoke test. Empty fields are left out."""

    model_config = ConfigDict(extra="allow")

    key: Key
    result: Literal["ok", "broken"]
    backend: str | None = about("The runtime that was tested. Without it, a CUDA one.", default=None)
    reason: str = ""
    cause: str | None = about("Why it is broken, as a code of the troubleshooting page.", default=None)
    fix: str | None = None
    time: str | None = None
    checks: dict[str, str] = about("Each check's result: passed, wrong, failed or skipped.", default={})
    packages: dict[str, str] = about("The versions of the runtime, NVIDIA's libraries and numpy.", default={})
    libraries: dict[str, str] = about("Where each library was loaded from.", default={})
    warnings: list[str] = about("What the test found that does not rule the GPU out.", default=[])
    blamed: str | None = about("A system library that did not load. The verdict lapses once it does.", default=None)
    preloaded: list[str] = about("NVIDIA's libraries in LD_PRELOAD. With others there, it lapses.", default=[])
    uuid: str | None = about("Which of several GPUs was tested.", default=None)
    gpus_alike: bool = about("Whether those were all of one model, so that any of them will do.", default=False)
    kept_instead_of: str | None = about("The digest of the lock to which this runtime was preferred.", default=None)


class Timeouts(Model):
    """How often the smoke test has hung for one key, and when it last did."""

    key: Key
    count: int
    time: str


class GpuState(Stored):
    """gpu_state.json, in the data folder. The Imprint application reads and writes the three `ort_gpu` keys too."""

    ort_gpu: str | None = about("The CUDA verdict in force: ok or broken.", default=None)
    ort_gpu_reason: str | None = None
    ort_gpu_env: Key | None = about("That verdict's key.", default=None)
    verdicts: list[Verdict | Any] = about("The latest verdict for each of up to 32 keys, oldest first.", default=[])
    timeouts: Timeouts | None = None
    fails_with: dict[str, list[str]] = about(
        "By a runtime's digest: other copies of NVIDIA's libraries that made its test fail.", default={}
    )


class SavedProfile(Stored):
    """profile.json, in the data folder: the options that a run was given, for later runs."""

    profile: str | None = about("auto, gpu or cpu.", default=None)
    placement: str | None = about("auto, overlay or in-place.", default=None)
    fallback: list[str] | str | None = about("The words of --fallback.", default=None)
    beside: list[str] | str | None = about("The words of --beside.", default=None)
    without: list[str] | str | None = about("cudnn, cufft, or both.", default=None)
    autoload: bool | None = about("Whether the start-up hook is installed.", default=None)
    tune: str | None = about("auto or off: whether programs tune themselves.", default=None)


class RememberedDefaults(Model):
    file: str | None = about("The `pyproject.toml` that has them. Null for the arguments of `enable_gpu()`.")
    values: dict[str, Any] = about("They count while that file is missing, as it can be from an image.")


class Tuner(Model):
    command: list[str] = about("A program adds the cache, `.imprint` and the data folder.")
    cache: str


class Remembered(Stored):
    """environment.json, in `.imprint`."""

    locks: str | None = about("The folder of locks in use, or `shipped`.", default=None)
    locks_copy: str | None = about("If that is a bundle: the folder in `.imprint` with a copy of them.", default=None)
    data_dir: str | None = about("The data folder, unless it is `.imprint`.", default=None)
    chosen: list[str] | None = about(
        "Which of `data_dir` and `locks` the user chose. Null for those that are not the usual ones.", default=None
    )
    defaults: RememberedDefaults | None = about("The settings of its project or application.", default=None)
    tuner: Tuner | None = about("While programs are to tune themselves: what they start for that.", default=None)
    ran_on_cpu: str | None = about("A digest of the packages that last ran a model on the CPU.", default=None)


class SwapUnderWay(Model):
    """What programs need to know until the run has written its records."""

    changing: list[str] = about("The dist-info folders that come or go, relative to the environment.")
    verdict: Verdict | None = about("On the runtime that programs get meanwhile.")


class OfferedPlugin(Model):
    distribution: str
    module: str = about("Its `get_library_path()` gives the library to register.")
    folder: str | None = about(
        "Its own overlay, relative to `.imprint`. Null if it lies with the runtime.", default=None
    )
    files: dict[str, int] = about("The sizes of its libraries there.", default={})


class OfferedProvider(Model):
    """A provider that a program's sessions can name."""

    name: str = about("As ONNX Runtime has it.")
    title: str = about("As a message has it.")
    backend: str
    digest: str = about("The `runtime` of its verdict's key.")
    packages: dict[str, str] = about("Beside the runtime: as in its verdict.", default={})
    plugin: OfferedPlugin | None = about("Null for one that is built into the runtime.")


class ActiveRuntime(Stored):
    """runtime.json, in `.imprint`: the one pointer that the start-up hook follows."""

    placement: Placement | None = None
    backend: str | None = None
    digest: str | None = about("The `runtime` of its verdict's key.", default=None)
    providers: list[OfferedProvider] = about(
        "The runtime's own, then the plugins beside it, each of which is offered while its verdict is `ok`. "
        "The list counts only while the first has the `backend` and `digest` above.",
        default=[],
    )
    overlay: str | None = about("The folder that programs import it from, relative to `.imprint`.", default=None)
    spare: str | None = about("In place: the folder that they get if it has been overwritten.", default=None)
    listed_as: str | None = about("In place: its dist-info folder.", default=None)
    files: dict[str, int] = about("The sizes of the runtime's main files.", default={})
    libraries: list[str] = about("The NVIDIA libraries that the guard requires.", default=[])
    packages: dict[str, str] = about("As in its verdict, which they identify where `digest` does not.", default={})
    covers: list[str] | None = about(
        "The builds that were there before the overlay, by dist-info folder. Null covers any build.", default=None
    )
    cpu_build: str | None = about("The version of the CPU build that the overlay was made over.", default=None)
    python: str | None = about("The version that it is for. Another Python gets no overlay.", default=None)
    swap: SwapUnderWay | None = about("Only while a run changes site-packages.", default=None)


class CheckedPackage(Model):
    times: dict[str, int] = about("Each file's modification time in nanoseconds, by its path in RECORD.")
    boot: str | None = about("The boot in which they may not have reached the disk yet.", default=None)


class CheckedFiles(Stored):
    """files.json, in `.imprint`: the files whose content is known to be right, so that they are not hashed again."""

    packages: dict[str, CheckedPackage] = about("By dist-info folder, relative to the environment.", default={})


class UnpackedFile(Model):
    hash: str
    size: int
    modified: int = about("Its modification time in nanoseconds.")


class UnpackedWheel(Stored):
    """unpacked-v1/HASH/wheel.json, in the cache."""

    wheel: str = about("The wheel's file name.", default="")
    files: dict[str, UnpackedFile] = about("By their paths in the wheel.", default={})
    boot: str | None = about("The boot in which they may not have reached the disk yet.", default=None)


class SettingFields(Model):
    """A `Setting`, as JSON has it."""

    provider: str
    options: dict[str, str] = about("The provider's.")
    rewrites: list[str] = about("The changes to the copy of the model that a session loads, if any.", default=[])
    cuda_graphs: bool = about("Whether a call whose shapes recur is one launch of a CUDA graph.", default=False)
    threads: int = about("Of its pool on the CPU. 0 leaves them as they are.", default=0)
    spinning: str = about("When those may spin while they wait: `in_calls`, `never`, or empty for as is.", default="")

    @property
    def setting(self) -> Setting:
        return Setting.of(dict(self))


class SavedModel(SettingFields):
    """What `check --save` found, for `imprint_runtime.providers(model_path)`."""

    model_config = ConfigDict(extra="allow")

    model: str = about("Its real path.")
    size: int
    modified: int = about("Its modification time in nanoseconds.")
    key: Key | dict[str, Any] | None = about("The key of the verdict under which it was measured.", default=None)
    time: str


class SavedModels(Stored):
    """models.json, in the data folder, as releases up to 0.3.0 wrote it. A run copies its entries to tuned.json."""

    models: list[SavedModel] = about("One entry for each model.", default=[])


class _Entry(SettingFields):
    model: str
    size: int
    sha256: str | None = None
    data_files: dict[str, dict[str, int | str]] = about("The `size` and `sha256` of its external data.", default={})
    copy_sha256: str | None = about("With `rewrites`: of the copy, `rewritten-v1/SHA256/model.onnx`.", default=None)
    conditions: dict[str, str] = about("The options that can change an answer. A session needs the same.", default={})
    guards: dict[str, Any] = about(
        "What sends a call to the CPU, which may refuse it: an input outside its `ranges`; one of the `lookups` with "
        "an index out of range; a zero among the `divisors`; and with `ordinary`, an empty or non-finite input.",
        default={},
    )
    holds_for: dict[str, int] | None = about(
        "With `threads` or `spinning`, what a session needs to get them: its process's usable `cores`, the `workers` "
        "that it is one of, and the `own_threads` that its program chose, or 0. Such an entry needs no GPU.",
        default=None,
    )
    moves: bool = about("Otherwise it reaches only the sessions that name its provider.", default=True)
    corrects: bool = about("The program's own setting was wrong, so speed is no reason to end it.", default=False)
    is_random: bool = about("Then a program that sets a seed does not get the setting.", default=False)
    fork_signs: list[str] = about("The signs of forking that the tuned programs showed.", default=[])
    as_is: str = about("If it has no setting: the code of `tune`'s reason, such as `no_faster`.", default="")
    packages: dict[str, str] = about("It applies while programs get these versions.")


class SharedModel(_Entry):
    """As in tuned.json. `model` is its path from the project or from site-packages, or words for any other."""

    model_config = ConfigDict(extra="forbid", strict=True)

    sha256: str
    checksum: str = about("Of a provider's setting: it shows that the entry is as `tune` wrote it.", default="")


class SharedModels(Document):
    """imprint-tuned.json, beside pyproject.toml: what `tune` found on each kind of machine."""

    model_config = ConfigDict(extra="forbid")

    cpu: dict[str, list[SharedModel]] = about("For machines with no proven GPU, by their processor.", default={})
    gpu: dict[str, list[SharedModel]] = about("By the model of the proven GPU, `with` its backend.", default={})


class TunedModel(_Entry):
    """An entry without `sha256` is one of release 0.3.0, which has `checksum` and `external`. It has lapsed."""

    model_config = ConfigDict(extra="allow")

    model: str = about("Its path when it was tuned, or words for a model in memory. The next three identify it.")
    gpu: str | None = about("It applies while the verdict in force is `ok`, and has this GPU.")
    machine: str = about("Of an entry from imprint-tuned.json: the kind that it is for.", default="")
    time: str

    def reaches(self, own_provider: str) -> bool:
        return self.moves or own_provider == self.provider

    @property
    def entry(self) -> dict[str, Any]:
        """As its file has it."""
        return self.model_dump(exclude_unset=True)


class TunedModels(Stored):
    """tuned.json, in the data folder: the settings that `tune` and `check --save` found."""

    models: list[TunedModel] = about(
        "Of `tune`, for every session of the model: one for each model, its conditions and a model of GPU, and one of "
        "threads for each `holds_for`.",
        default=[],
    )
    checked: list[SavedModel] = about("Of `check --save`: one for each path.", default=[])
    source: str | None = about("In `shared-v1`: the imprint-tuned.json that `models` is from.", default=None)


class SessionOutcome(SettingFields):
    """What a program's latest session of a model really got."""

    model: str = about("Its path, or words for a model in memory.")
    own_provider: str = about("Where the program's own code puts it.")
    tuned: bool
    why_not: str | None
    since: str


class SessionOutcomes(Stored):
    """sessions.json, in the data folder. Programs write it, once anything is tuned or is to be."""

    sessions: list[SessionOutcome] = about("The latest 64.", default=[])


class Tries(Stored):
    """tries.json, in the data folder."""

    models: list[dict[str, Any]] = about(
        "A model's identity as in tuned.json; the build and GPU `with` which it was tuned in the background; the "
        "`count` of those tries; and the code that the last has `ended` with.",
        default=[],
    )


class KnownDigests(Stored):
    """digests.json, in the data folder. Programs write it too."""

    files: dict[str, str] = about("A file's SHA-256, by its inode, size and times.", default={})


class BundleManifest(SavedProfile):
    """bundle.json, in a bundle. Its options apply where none is given or saved."""

    platform: str | None = None
    python: str | None = None
    wheels: list[str] = about("Their file names.", default=[])
