"""The indexes that uv is configured with, in uv's order.

uv has two orders. A project is read as `uv lock` reads it, and anything else as `uv pip compile` does.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args
from urllib.parse import quote, urlsplit

from ..messages import Finding
from .credentials import without_credentials
from .source import Role, Source, as_url, is_path
from .uv_files import IndexTable, PipTable, Settings, Strategy, UvFiles, invalid, is_project


@dataclass(frozen=True)
class _Entry:
    index: IndexTable
    settings: Settings | None  # None for a variable


class UvConfig:
    def __init__(self, application: Path | None) -> None:
        self.files = UvFiles(application)
        self.problems = self.files.problems
        self.for_project = is_project(application)
        self.ranked: list[Source] = []
        self.explicit: list[Source] = []
        self.default: list[Source] | None = None  # empty where uv is told to use no default index
        self.project_sets_default = False
        self.variable_sets_default = False
        self.named_by_variables: dict[str, Source] = {}
        self.no_index = False
        self._rank(self._entries())
        self._apply_no_index()
        self.strategy = self._strategy()

    @property
    def is_default_meant(self) -> bool:
        """Whether uv's default index is meant for this work, and not only left in a file of the machine's."""
        workspace = self.files.workspace
        is_uv_project = any(settings.of_project for settings in self.files.settings)
        if workspace and (workspace.root.path.parent / "uv.lock").is_file():
            is_uv_project = True
        return is_uv_project or self.variable_sets_default or bool(os.environ.get("UV_CONFIG_FILE"))

    def find_links(self, *, of_project_only: bool) -> list[Source]:
        entries = []
        if not of_project_only:
            for word in os.environ.get("UV_FIND_LINKS", "").split(","):
                entries.append(_Entry(IndexTable(url=word.strip(), format="flat"), None))
        for settings, table in self._tables():
            if settings.of_project or not of_project_only:
                entries += [_Entry(IndexTable(url=url, format="flat"), settings) for url in table.find_links]
        found = [self.source(entry.index, entry.settings, Role.LINKS) for entry in entries if entry.index.url]
        return [source for source in found if source]

    def insecure_hosts(self) -> list[str]:
        hosts = os.environ.get("UV_INSECURE_HOST", "").split()
        for settings in self.files.settings:
            hosts += settings.table.allow_insecure_host
        return [host.rpartition("://")[2].partition("/")[0] for host in hosts]

    def passed_over(self) -> list[Finding]:
        """A warning if the project lists indexes to search, and uv takes its settings from another file."""
        found = [settings.path for settings in self.files.settings if settings.of_project]
        project = self.files.workspace.project if self.files.workspace else None
        if not (found and project and project.table) or project.path in found:
            return []
        if all(index.explicit for index in project.table.index):
            return []
        message = f"The indexes in {project.path} were not searched: uv takes its settings from {found[0]}."
        return [Finding("index_ignored", "warning", message, "Move them there, or name them in [tool.uv.sources].")]

    def source(self, index: IndexTable, settings: Settings | None, role: Role) -> Source | None:
        """None, and a problem, if it has no usable address."""
        location, is_index = index.url, index.format == "simple"
        if settings and is_path(location):
            location = str(settings.path.parent / os.path.expanduser(location))
        url = as_url(location, is_index) if index.url.strip() else None
        if url is None:  # not quoted: a malformed address can hide a password anywhere
            place = settings.path if settings else "uv's variables"
            message = f"An index in {place} is neither a valid http, https or file URL, nor a folder."
            self.problems.append(invalid(message, "Correct it. Special characters in a password need %-encoding."))
            return None
        return Source(
            _with_credentials(url, index.name),
            is_index,
            role,
            is_uvs=True,
            needs_login=index.authenticate == "always",
            refuses_login=index.authenticate == "never",
            ignored_statuses=tuple(index.ignore_error_codes),
            name=index.name,
        )

    def _entries(self) -> list[_Entry]:
        """Strongest first."""
        tables = [_Entry(index, settings) for settings in self.files.settings for index in settings.table.index]
        variables = _from_variable("UV_DEFAULT_INDEX", tables, default=True) + _from_variable("UV_INDEX", tables)
        old_variables = _from_variable("UV_EXTRA_INDEX_URL", []) + _from_variable("UV_INDEX_URL", [], default=True)
        old_keys = []
        for settings, table in self._tables():
            old_keys += [_Entry(IndexTable(url=url), settings) for url in table.extra_index_url]
            if table.index_url:
                old_keys.append(_Entry(IndexTable(url=table.index_url, default=True), settings))
        if self.for_project:
            return variables + tables + old_variables + old_keys
        return variables + old_variables + tables + old_keys

    def _rank(self, entries: list[_Entry]) -> None:
        names = set()
        for entry in entries:
            index = entry.index
            if index.default and entry.settings and entry.settings.of_project:
                self.project_sets_default = True
            if index.name and index.name in names:  # the stronger one of that name replaces it
                continue
            names.add(index.name)
            source = self.source(index, entry.settings, Role.SPARE)
            if source is None:
                continue
            if index.name and entry.settings is None:
                self.named_by_variables[index.name] = source
            if index.default and self.default is None:
                self.default = [] if index.explicit else [replace(source, role=Role.MERGED)]
                self.variable_sets_default = entry.settings is None
            if index.explicit:
                self.explicit.append(source)
            elif not index.default:
                self.ranked.append(replace(source, role=Role.RANKED))

    def _apply_no_index(self) -> None:
        for settings, table in self._tables():
            if table.no_index is None:
                continue
            if table.no_index:
                self.no_index = True
                self.ranked, self.explicit, self.default = [], [], []
                self.project_sets_default |= settings.of_project
            return

    def _strategy(self) -> Strategy:
        named = os.environ.get("UV_INDEX_STRATEGY")
        if named in get_args(Strategy):
            return cast(Strategy, named)
        if named:
            fix = f"Set it to one of {', '.join(get_args(Strategy))}."
            self.problems.append(invalid("UV_INDEX_STRATEGY names no strategy of uv's.", fix))
        for settings, table in self._tables():
            is_for_pip_only = self.for_project and table is settings.table.pip
            if table.index_strategy and not is_for_pip_only:
                return table.index_strategy
        return "first-index"

    def _tables(self) -> list[tuple[Settings, PipTable]]:
        """Strongest first. `uv lock` ignores the `pip` tables, but a private index in one is safer heeded."""
        top: list[tuple[Settings, PipTable]] = [(settings, settings.table) for settings in self.files.settings]
        pip = [(settings, settings.table.pip) for settings in self.files.settings if settings.table.pip]
        return top + pip if self.for_project else pip + top


def _from_variable(variable: str, configured: list[_Entry], *, default: bool = False) -> list[_Entry]:
    """Each word is an address, `name=address`, or the name of an index in the files."""
    by_name = {entry.index.name: entry for entry in reversed(configured)}
    value = os.environ.get(variable, "").strip()
    entries = []
    for word in [value] if default and value else value.split():
        if word in by_name:
            index = by_name[word].index.model_copy(update={"default": default, "explicit": False})
            entries.append(_Entry(index, by_name[word].settings))
        elif named := re.fullmatch(r"([\w.-]+)=(.+)", word):
            entries.append(_Entry(IndexTable(name=named[1], url=named[2], default=default), None))
        else:
            entries.append(_Entry(IndexTable(url=word, default=default), None))
    return entries


def _with_credentials(url: str, name: str | None) -> str:
    if not name or url.startswith("file:"):
        return url
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    user = quote(os.fsencode(os.environ.get(f"{prefix}_USERNAME", "")), safe="")
    password = quote(os.fsencode(os.environ.get(f"{prefix}_PASSWORD", "")), safe="")
    if not (user or password):
        return url
    user = user or urlsplit(url).username or ""
    login = f"{user}:{password}" if password else user
    return without_credentials(url).replace("://", f"://{login}@", 1)
