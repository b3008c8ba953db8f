"""Reads where wheels come from: pip's and uv's configuration, as the command line and the lock amend it.

The machine that installs need not have uv. Which index uv takes a package from, it says by the hashes in its export.
"""

import configparser
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal
from urllib.parse import quote, urlsplit

import platformdirs
from pydantic import BaseModel, ConfigDict, ValidationError

from .._plumbing.files import read_text
from ..errors import SetupError
from ..messages import Finding
from ..options import Options
from ..packages import canonical
from ..project.pyproject import NAME, Pyproject, read_pyproject
from ..project.search import Project, project_around, start_folder
from ..project.tools import UV, tools_of
from .sources import Role, Source, Sources, as_url, invalid_setting, is_on, without_credentials


def configured_sources(
    options: Options,
    prefix: str = sys.prefix,
    file_options: Sequence[tuple[str, str]] = (),
    *,
    application: Path | None = None,
    for_locking: bool = False,
) -> Sources:
    """`file_options` are those of a lock or a requirements file. `application` is what `--from` named."""
    pip, uv = pip_settings(prefix), _Uv(application, reads_current_folder=options.host is None)
    file = defaultdict(list)
    for name, value in file_options:
        file[name].append(value)
    if for_locking:  # the sources decide what is pinned, so the folders that only this machine knows are left out
        remote = [url for url in pip.get("extra-index-url", "").split() if url.startswith(("http:", "https:"))]
        pip |= {"extra-index-url": " ".join(remote), "find-links": ""}
        uv.machines_links.clear()
    else:  # the hashes decide what is installed, so the file's index is only one more place to look in
        file["extra-index-url"] = file.pop("index-url", []) + file["extra-index-url"]

    found = _wheelhouse(options.wheelhouse) + _parsed(pip.get("find-links", "").split(), Role.LINKS)
    warnings: list[Finding] = []
    if options.index_url or not ("no-index" in file or is_on(pip, "no-index")):
        default, warnings = _default_index(options.index_url, file["index-url"], pip, uv)
        found += uv.ranked
        if for_locking and any(source.is_uvs and source.role is not Role.SPARE for source in uv.ranked + default):
            found += _parsed(file["extra-index-url"], Role.RANKED)  # to uv, any extra index precedes the default
        found += default + uv.spare
    if options.index_url or "no-index" not in file:
        found += _parsed(file["extra-index-url"], Role.MERGED)
    found += _parsed(file["find-links"], Role.LINKS) + uv.projects_links + uv.machines_links

    return Sources(
        places=_usable(found, offline=options.offline),
        named=uv.named,
        only_uv_can_rank=uv.has_an_order_of_its_own,
        offline=options.offline,
        pip=pip,
        trusted_hosts=(*pip.get("trusted-host", "").split(), *file["trusted-host"], *uv.insecure_hosts),
        timeout=_number(pip, "timeout", 15) or 15,
        retries=int(_number(pip, "retries", 5)),
        is_impatient=options.host is not None,
        malformed=not all(source.url for source in found),
        problems=tuple(uv.problems),
        passed_over=tuple(warnings),
    )


def _default_index(
    flag: str | None, in_file: list[str], pip: Mapping[str, str], uv: "_Uv"
) -> tuple[list[Source], list[Finding]]:
    """The first that is set of: --index-url, uv's if it was chosen, the requirements', pip's, and uv's otherwise.

    pip's extra indexes go with pip's index. One that loses follows as a spare, with a warning if it is elsewhere.
    """
    named = flag or (in_file[-1] if in_file else pip.get("index-url"))
    extras = [] if in_file else pip.get("extra-index-url", "").split()
    if flag or uv.default is None:
        if not named:
            from pip._internal.models.index import PyPI  # pip has no public way to ask for it

            named = PyPI.simple_url
        return _parsed([named, *extras], Role.MERGED), []
    pips = _parsed([named, *extras] if named else extras, Role.MERGED)
    title = "pip's index" if named else "pip's extra index"
    rivals = [("uv's default index", uv.default), ("the requirements' --index-url" if in_file else title, pips)]
    if named and not uv.is_default_chosen:
        rivals.reverse()
    (winner, used), (loser, unused) = rivals
    warnings = []
    if pips and _addresses(used).isdisjoint(_addresses(unused)):
        message = f"Packages were looked for at {winner}, and not at {loser}."
        warnings.append(Finding("index_ignored", "warning", message, "To use that one, give it to --index-url."))
    return used + [replace(source, role=Role.SPARE) for source in unused], warnings


def _addresses(sources: Iterable[Source]) -> set[str]:
    return {without_credentials(source.url).rstrip("/") for source in sources if source.url}


def _usable(found: Iterable[Source], *, offline: bool) -> tuple[Source, ...]:
    """The sources that may be asked, with the spare ones last. Each counts once, in its first role."""
    places: dict[tuple[str, bool], Source] = {}
    for source in sorted(found, key=lambda source: source.role is Role.SPARE):
        if source.url and (source.is_local or not offline):
            places.setdefault((source.url, source.is_index), source)
    return tuple(places.values())


def _parsed(locations: Iterable[str], role: Role) -> list[Source]:
    is_index = role is not Role.LINKS
    return [Source(as_url(location, is_index) or "", is_index, role) for location in locations]


def _wheelhouse(folder: Path | None) -> list[Source]:
    if folder is None:
        return []
    if not folder.is_dir():
        fix = "Point --wheelhouse at a folder of wheels, such as one that `imprint-setup bundle` made."
        raise SetupError("wheelhouse_missing", f"There is no folder {folder}.", fix)
    return [Source(Path(os.path.abspath(folder)).as_uri(), False, Role.WHEELHOUSE)]


def _number(pip: Mapping[str, str], name: str, default: float) -> float:
    try:
        return min(1000, max(0.0, float(pip.get(name, default))))
    except ValueError:
        raise invalid_setting(f"pip's `{name}` is not a number.") from None


def pip_settings(prefix: str) -> dict[str, str]:
    """Those of `pip install` in that environment.

    `pip config list` cannot tell them: it sorts the files by name, which hides the one that wins, and obeys `quiet`.
    """
    files = configparser.RawConfigParser(strict=False)
    files.optionxform = _normal  # type: ignore[assignment, method-assign]
    for path in filter(os.path.isfile, _pip_files(prefix)):
        try:
            if os.name == "nt":  # pip reads it in the ANSI code page, so that is how a path in it is spelled
                files.read_string(path.read_text(encoding="locale", errors="replace"))
            else:
                files.read_string(read_text(path, megabytes=1))
        except PermissionError:  # pip skips it too. Such a file often holds root's password
            continue
        except (configparser.Error, UnicodeError):  # its text would quote the line, password and all
            raise invalid_setting(f"{path} is not a valid pip configuration.") from None
    settings = []
    for section in filter(files.has_section, ("global", "install")):
        settings += files.items(section)
    settings += [(_normal(name[4:]), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name: value.strip() for name, value in settings if value.strip()}


def _normal(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--").removeprefix("default-")


def _pip_files(prefix: str) -> list[Path]:
    """pip's documented configuration files, weakest first."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    name, legacy = ("pip.ini", "~/pip") if os.name == "nt" else ("pip.conf", "~/.pip")
    folders = platformdirs.site_config_dir("pip", False, multipath=True).split(os.pathsep)
    if sys.platform == "linux":
        folders.append("/etc")
    if not os.path.exists(named):
        folders.append(os.path.expanduser(legacy))
        if sys.platform == "darwin":
            folders.append(os.path.expanduser("~/.config/pip"))
        folders.append(platformdirs.user_config_dir("pip", False, roaming=True))
    return [Path(folder, name) for folder in (*folders, prefix)] + [Path(named)]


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


class _Uv:
    """What uv finds from the folder of `application`; or from the current folder, if there is nothing of uv's there.

    A file that cannot be read counts as empty, and leaves an error in `problems`. Logins of `uv auth` are not read.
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
        for path, is_chosen in _uv_files(nearest).items():
            settings = self._read(path)
            for table in filter(None, [settings.pip, settings]):
                self._add(table, path, is_chosen=is_chosen)
        for file in project.files if project else ():
            self._add_named(self._read(file.path), file.path)
            self.is_default_chosen |= UV in tools_of(file)
        self.has_an_order_of_its_own |= bool(self.ranked) and self._strategy not in (None, "first-index")

    def _variables(self) -> _Settings:
        """An index is URL or NAME=URL; or NAME alone, which moves an index of the files up."""
        settings = _Settings()
        for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
            value, is_default = os.environ.get(variable, ""), variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
            for text in [value.strip()] if is_default else value.split():
                if re.fullmatch(r"\w[\w-]*", text):
                    self.has_an_order_of_its_own = True
                elif named := re.fullmatch(r"(?:([\w.-]+)=)?(.+)", text, re.DOTALL):
                    settings.index.append(_Index(name=named[1], url=named[2], default=is_default))
        settings.find_links = list(filter(None, map(str.strip, os.environ.get("UV_FIND_LINKS", "").split(","))))
        settings.allow_insecure_host = os.environ.get("UV_INSECURE_HOST", "").split()
        settings.index_strategy = os.environ.get("UV_INDEX_STRATEGY")
        return settings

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
            if self.default is None:
                self.default, self.is_default_chosen = [], is_chosen
        for index in indexes:
            if index.default and self.default is None:
                self.default = [] if index.explicit else self._sources(index, path, Role.MERGED)
                self.is_default_chosen = is_chosen
            if index.default or index.explicit:
                self.spare += self._sources(index, path, Role.SPARE)
            else:
                self.ranked += self._sources(index, path, Role.RANKED)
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


def _uv_files(nearest: Path | None) -> dict[Path, bool]:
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
