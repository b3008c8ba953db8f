"""The indexes that uv is configured with, as places to look in. The machine that installs need not have uv.

Which of them uv would take a package from is not worked out here. uv says that itself, by the hashes in its export.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote, urlsplit

from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import SetupError
from ..packages import canonical
from ..project.pyproject import NAME, Pyproject, read_pyproject
from ..project.search import Project, project_around, start_folder
from ..project.tools import UV, tools_of
from .credentials import without_credentials
from .source import Role, Source, as_url


class _Table(BaseModel):
    """Only the keys that say where packages come from. The others are uv's business."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), strict=True, defer_build=True)


class _Index(_Table):
    url: str
    name: str | None = None
    default: bool = False
    explicit: bool = False
    format: Literal["simple", "flat"] = "simple"
    authenticate: Literal["auto", "always", "never"] = "auto"
    ignore_error_codes: list[int] = []


class _Settings(_Table):
    """A uv.toml, a pyproject.toml's `[tool.uv]`, or the `pip` table of either."""

    index: list[_Index] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    no_index: bool = False
    index_strategy: str | None = None
    allow_insecure_host: list[str] = []
    sources: dict[str, dict[str, object] | list[dict[str, object]]] = {}
    pip: "_Settings | None" = None


class UvConfig:
    """What uv finds from the folder of `application`; or from the current folder, if there is nothing of uv's there.

    A file that cannot be read counts as empty, and leaves an error in `problems`.
    """

    def __init__(self, application: Path | None, *, reads_current_folder: bool) -> None:
        self.problems: list[SetupError] = []
        self.ranked: list[Source] = []
        self.spare: list[Source] = []
        self.default: list[Source] | None = None  # empty where uv is told to use no default index
        self.is_default_chosen = False  # by a variable or for a project of uv's, and not only left in a file
        self.projects_links: list[Source] = []
        self.machines_links: list[Source] = []
        self.named: dict[str, list[Source]] = {}  # by the packages in `[tool.uv.sources]`
        self.insecure_hosts: list[str] = []
        self.has_an_order_of_its_own = False
        self._strategy: str | None = None

        nearest, project = _nearest(application, reads_current_folder)
        self._add(self._variables(), None, is_chosen=True)
        for path, is_chosen in _files(nearest).items():
            settings = self._read(path)
            for table in filter(None, [settings.pip, settings]):
                self._add(table, path, is_chosen=is_chosen)
        for file in project.files if project else ():
            self._add_named(self._read(file.path), file.path)
            self.is_default_chosen |= UV in tools_of(file)
        self.has_an_order_of_its_own |= bool(self.ranked) and self._strategy not in (None, "first-index")

    def _variables(self) -> _Settings:
        settings = _Settings()
        for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
            self._add_index(settings, os.environ.get(variable, "").strip(), is_default=True)
        for variable in ("UV_INDEX", "UV_EXTRA_INDEX_URL"):
            for word in os.environ.get(variable, "").split():
                self._add_index(settings, word, is_default=False)
        settings.find_links = list(filter(None, map(str.strip, os.environ.get("UV_FIND_LINKS", "").split(","))))
        settings.allow_insecure_host = os.environ.get("UV_INSECURE_HOST", "").split()
        settings.index_strategy = os.environ.get("UV_INDEX_STRATEGY")
        return settings

    def _add_index(self, settings: _Settings, text: str, *, is_default: bool) -> None:
        """`text` is URL or NAME=URL; or NAME alone, which moves an index of the files up."""
        named = re.fullmatch(r"(?:([\w.-]+)=)?(.+)", text, re.DOTALL)
        if re.fullmatch(r"\w[\w-]*", text):
            self.has_an_order_of_its_own = True
        elif named:
            settings.index.append(_Index(name=named[1], url=named[2], default=is_default))

    def _read(self, path: Path) -> _Settings:
        file = read_pyproject(path)
        cause = file.fault if os.path.exists(path) else "there is no such file"
        try:
            settings = _Settings.model_validate((file.get("tool.uv") or {}) if path.name == NAME else file.content)
        except ValidationError as error:  # its text would quote the value, password and all
            key = (*error.errors()[0]["loc"], "tool.uv")[0]
            settings, cause = _Settings(), f"`{key}` has a value that uv does not take"
        if cause and (path.name != NAME or _is_for_uv(file)):
            self._complain(f"Cannot read uv's configuration in {path}: {cause}.")
        return settings

    def _add(self, settings: _Settings, path: Path | None, *, is_chosen: bool) -> None:
        """What was added earlier is stronger. The variables have no `path`."""
        indexes = settings.index + [_Index(url=url) for url in settings.extra_index_url]
        if settings.index_url:
            indexes.append(_Index(url=settings.index_url, default=True))
        if settings.no_index:
            indexes = []
        for index in indexes:
            if index.default and self.default is None:
                self.default = [] if index.explicit else self._sources(index, path, Role.MERGED)
                self.is_default_chosen = is_chosen
            if index.default or index.explicit:
                self.spare += self._sources(index, path, Role.SPARE)
            else:
                self.ranked += self._sources(index, path, Role.RANKED)
        if settings.no_index and self.default is None:
            self.default, self.is_default_chosen = [], is_chosen
        links = self.projects_links if path and is_chosen else self.machines_links
        for url in settings.find_links:
            links += self._sources(_Index(url=url, format="flat"), path, Role.LINKS)
        for host in settings.allow_insecure_host:
            self.insecure_hosts.append(host.rpartition("://")[2].partition("/")[0])
        self._strategy = self._strategy or settings.index_strategy

    def _add_named(self, settings: _Settings, path: Path) -> None:
        """uv reads `sources`, and the indexes that they name, from every file of the project."""
        for index in settings.index:
            self.spare += self._sources(index, path, Role.SPARE)
        for package, tables in settings.sources.items():
            names = [table.get("index") for table in (tables if isinstance(tables, list) else [tables])]
            named = [source for source in (*self.ranked, *self.spare) if source.name and source.name in names]
            self.named.setdefault(canonical(package), []).extend(named)

    def _sources(self, index: _Index, path: Path | None, role: Role) -> list[Source]:
        """The source for an index; or none, if it has no usable address."""
        is_index = index.format == "simple"
        url = as_url(index.url, is_index, path.parent if path else "")
        if url is None:  # not quoted: a malformed address can hide a password anywhere
            place = path or "uv's variables"
            self._complain(f"An index in {place} is neither a valid http, https or file URL, nor a folder.")
            return []
        url, ignored = _with_credentials(url, index.name), tuple(index.ignore_error_codes)
        return [Source(url, is_index, role, True, index.authenticate, ignored, index.name)]

    def _complain(self, message: str) -> None:
        fix = "Correct it: it decides where packages come from. Special characters in a password need %-encoding."
        self.problems.append(SetupError("uv_config_invalid", message, fix))


def _nearest(application: Path | None, reads_current_folder: bool) -> tuple[Path | None, Project | None]:
    """The nearest file with settings, and the project. A workspace's member has no settings of its own."""
    starts = []
    if application and os.path.isfile(application):
        starts.append(Path(os.path.abspath(application)).parent)
    if reads_current_folder:
        with suppress(FileNotFoundError):  # the current folder has been deleted
            starts.append(start_folder())
    for start in starts:
        project = project_around(start)
        first = project.folder if project and project.members else start
        for folder in (first, *first.parents):
            if os.path.isfile(folder / "uv.toml"):
                return folder / "uv.toml", project
            if _is_for_uv(read_pyproject(folder / NAME)):
                return folder / NAME, project
    return None, project_around(starts[0]) if starts else None


def _is_for_uv(file: Pyproject) -> bool:
    return file.has("tool.uv") or bool(file.fault and re.search(r"\buv\b", file.text))


def is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")


def _files(nearest: Path | None) -> dict[Path, bool]:
    """The files that uv reads, the strongest first, and whether each was chosen for this project."""
    if os.environ.get("UV_CONFIG_FILE"):
        return {Path(os.path.abspath(os.path.expanduser(os.environ["UV_CONFIG_FILE"]))): True}
    if is_on(os.environ, "UV_NO_CONFIG"):
        return {}
    if os.name == "nt":
        folders = [os.environ.get("APPDATA", ""), os.environ.get("PROGRAMDATA", "")]
    else:
        folders = [os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]
        folders += [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    if is_on(os.environ, "UV_NO_SYSTEM_CONFIG"):
        del folders[1:]
    paths = [Path(folder, "uv", "uv.toml") for folder in folders if folder]
    if nearest:
        paths.insert(0, nearest)
    return {path: path == nearest for path in paths if os.path.isfile(path)}


def _with_credentials(url: str, name: str | None) -> str:
    """The address with the login from UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD, if either is set."""
    if not name or url.startswith("file:"):
        return url
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    user = quote(os.fsencode(os.environ.get(f"{prefix}_USERNAME", "")), safe="")
    password = quote(os.fsencode(os.environ.get(f"{prefix}_PASSWORD", "")), safe="")
    if not (user or password):
        return url
    login = f"{user or urlsplit(url).username or ''}:{password}".removesuffix(":")
    return without_credentials(url).replace("://", f"://{login}@", 1)
