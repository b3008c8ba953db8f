"""A project's `imprint-tuned.json`, and the copy of it that a run leaves for programs.

Anyone may have written the file, so all that it names is checked here. Programs never read it.
A kind of machine is a model of GPU with its backend or, where none is proven, a model of processor. `tune` changes
only its own kind's lines for the models that it ran, and none that is for other cores or a newer runtime.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .._plumbing import reads
from .._plumbing.files import MEGABYTE, read_text, write_atomically
from .._plumbing.redaction import printable
from ..documents.base import SCHEMA
from ..documents.stored import SharedModel, SharedModels, TunedModel
from ..errors import SetupError, file_errors
from ..project.search import Project, project_in
from ..providers import provider_named
from ..user_python.graphs.rewrites import REWRITES
from ..user_python.imprint_runtime import records
from ..user_python.imprint_runtime.tuned import store
from ..user_python.imprint_runtime.tuned.store import BEFORE_THE_BACKEND
from .tuned import read_tuned

Lines = dict[str, dict[str, list[dict[str, Any]]]]  # the entries as the file has them: by `cpu` or `gpu`, and by kind

OUTSIDE = " (outside the project)"
_DEFAULTS = {name: each.default for name, each in SharedModel.model_fields.items() if not each.is_required()}
_PLACE = re.compile(r"^(~|[a-zA-Z]:|[/\\])|\0")  # a home folder, a drive or the root, on any system
_DECISIVE = ("sha256", "data_files", "conditions", "provider", "options", "rewrites", "guards", "moves", "is_random")
_TUNE_ANEW = "Correct it, or take that entry out and tune again."


@dataclass(frozen=True)
class Shared:
    folder: Path  # of the copy, or where that belongs
    taken: Sequence[TunedModel]  # from there: what programs go by
    file: Path | None = None  # the project's, if it is at hand
    wanted: Sequence[TunedModel] = ()  # the file's entries; or `taken`, in an image that lacks the project
    source: str | None = None  # of `wanted`
    fault: SetupError | None = None  # of the file. Programs then keep what they have


def read_shared(project: Project | None, home: Path, data_dir: Path, *, is_an_applications: bool) -> Shared:
    """An environment remembers the file, as it does the table, until a project is seen to have lost it."""
    folders = records.shared_folders(str(home), str(data_dir))
    reads.note(*(Path(each, records.TUNED_FILE) for each in folders))
    folder = Path(records.shared_folder(str(home), str(data_dir)) or folders[-1])
    copy = read_tuned(folder)
    taken, source = copy.document.models, records.as_text(copy.content.get("source"))
    with reads.about("profile"):
        of_source = project_in(Path(source).parent) if source and not is_an_applications else None
        for each in filter(None, [project, of_source]):
            file = each.folder / records.SHARED_FILE
            if reads.is_file(file):
                try:
                    return Shared(folder, taken, file, entries_of(read_lines(file)), str(file))
                except SetupError as error:
                    return Shared(folder, taken, wanted=taken, source=source or None, fault=error)
    is_moved = project is not None and project.folder == home.parents[1]  # together with its environment
    if of_source or is_moved:
        return Shared(folder, taken)
    return Shared(folder, taken, wanted=taken, source=source or None)


def entries_of(lines: Lines) -> list[TunedModel]:
    entries = []
    for device, kinds in lines.items():
        for machine, its_lines in kinds.items():
            entries += [TunedModel.model_construct(**_as_entry(line, device, machine)) for line in its_lines]
    return entries


def _as_entry(line: dict[str, Any], device: str, machine: str) -> dict[str, Any]:
    """As `tuned.json` would have it on such a machine."""
    is_about_the_gpu = device == "gpu" and (line.get("as_is") or not line.get("holds_for"))
    gpu = machine.rpartition(BEFORE_THE_BACKEND)[0] if is_about_the_gpu else None
    return {**_DEFAULTS, **line, "gpu": gpu, "machine": machine, "time": ""}


def read_lines(file: Path) -> Lines:
    with file_errors(file):
        text = read_text(file, megabytes=1)
    if re.search("^(<{7}|>{7})", text, re.MULTILINE):
        fix = (
            "Keep the entries of both sides. Or take one side, as `git checkout --ours` does, and then run "
            "`imprint-setup tune --share` on each machine that has lost its entries."
        )
        raise _invalid(file, "it has the marks of a merge conflict", fix)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
        if isinstance(content, dict) and type(content.get("schema")) is int and content["schema"] > SCHEMA:
            message = f"{file} was written by a newer imprint-setup (schema {content['schema']})."
            raise SetupError("schema_too_new", message, "Upgrade imprint-setup. The file was left as it is.")
        SharedModels.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its content"
        what = "is not known" if problem["type"] == "extra_forbidden" else f"is not valid ({problem['msg']})"
        raise _invalid(file, f"`{place}` {what}", f"{_TUNE_ANEW} If a newer release wrote it, upgrade.") from None
    except (ValueError, RecursionError) as error:
        raise _invalid(file, f"it is not valid JSON ({error})", "Correct it, or restore it with git.") from None
    lines: Lines = {device: content.get(device, {}) for device in ("cpu", "gpu")}
    for entry in entries_of(lines):
        fault = _fault_in(entry)
        if fault:
            raise _invalid(file, f"the entry of {entry.model[:80]} for {entry.machine[:80]} {fault}", _TUNE_ANEW)
    return lines


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge can leave a kind of machine twice, and the first would be lost."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"it has {key!r} twice")
        content[key] = value
    return content


def _fault_in(entry: TunedModel) -> str | None:
    for path in (entry.model, *entry.data_files):
        if is_a_place(path) or not store.is_inside(path):
            return f"has a path outside the project, {path}"
    provider = provider_named(entry.provider)
    if not (provider or entry.as_is):
        return f"names the unknown provider {entry.provider}"
    known = [provider.precise_options, *(each.options for each in provider.settings)] if provider else []
    for name, value in entry.options.items():
        if not any(options.get(name) == value for options in known):
            return f"has the unknown option {name}={value}"
    for name in entry.rewrites:
        if name not in [rewrite.name for rewrite in REWRITES]:
            return f"has the unknown rewrite {name}"
    is_on_cuda = provider is not None and provider.is_cuda
    if not store.is_valid(dict(entry)) or ((entry.rewrites or entry.cuda_graphs) and not is_on_cuda):
        return "is not one that `tune` could have written"
    if getattr(entry, "checksum", "") != _checksum_of(entry):
        return "has been changed since it was measured, by hand or by a merge of two entries"
    return None


def _checksum_of(model: TunedModel) -> str:
    """Of all that decides whether a setting's answers are right. Git would gladly join the halves of two entries."""
    if model.as_is or model.holds_for:
        return ""
    decisive = json.dumps([getattr(model, name) for name in _DECISIVE], sort_keys=True)
    return hashlib.sha256(decisive.encode()).hexdigest()[:12]


def is_a_place(text: str) -> bool:
    return bool(_PLACE.search(text))


def _invalid(file: Path, why: str, fix: str) -> SetupError:
    return SetupError("project_invalid", f"Cannot use {file}: {printable(why)[:400]}.", fix)


def line_of(model: TunedModel, name: str) -> dict[str, Any]:
    """Without its defaults, and without the time, so that the same finding changes no line."""
    values = {**dict(model), "model": name, "packages": dict(sorted(model.packages.items()))}
    values["checksum"] = _checksum_of(model)
    keys = ["model", *SharedModel.model_fields]
    return {key: values[key] for key in keys if key not in _DEFAULTS or values[key] != _DEFAULTS[key]}


def write_lines(file: Path, lines: Lines) -> None:
    """Git merges the changes of two kinds of machine, since lines that never change stand between them."""
    content: dict[str, Any] = {"schema": SCHEMA}
    for device in ("cpu", "gpu"):
        content[device] = {kind: each for kind, each in sorted(lines.get(device, {}).items()) if each}
    data = json.dumps(content, indent=2).encode() + b"\n"
    if len(data) > MEGABYTE // 2:  # its copy has the defaults too
        fix = "Take out the models and machines that are no longer in use."
        raise SetupError("file_too_large", f"{file} would grow beyond half a megabyte.", fix)
    write_atomically(file, data)


def name_of(model: str, roots: Sequence[str]) -> str:
    """What the file calls a model: its path from the first of the roots that has it."""
    if not os.path.isabs(model):
        return model
    for root in roots:
        for resolved in (os.path.abspath, os.path.realpath):
            if Path(resolved(model)).is_relative_to(resolved(root)):
                return Path(resolved(model)).relative_to(resolved(root)).as_posix()
    return os.path.basename(model) + OUTSIDE


def is_a_path(name: str) -> bool:
    """The name of a model in memory or outside the project ends with words in brackets."""
    return not name.endswith(")")
