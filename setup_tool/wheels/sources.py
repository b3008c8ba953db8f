"""Where wheels come from: pip's and uv's configuration, as the command line and the lock amend it."""

import configparser
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

import platformdirs

from .._plumbing.files import read_text
from ..errors import SetupError
from ..messages import Finding
from ..options import Options
from .credentials import without_credentials
from .source import Role, Source, as_url
from .uv_config import UvConfig, is_on


@dataclass(frozen=True)
class Sources:
    places: tuple[Source, ...]  # in the order to ask them
    named: Mapping[str, Sequence[Source]] = field(default_factory=dict)  # by the packages in `[tool.uv.sources]`
    only_uv_can_rank: bool = False  # as under an `index-strategy`
    offline: bool = False
    pip: Mapping[str, str] = field(default_factory=dict)  # its settings, which name the proxy and the certificates
    trusted_hosts: tuple[str, ...] = ()
    timeout: float = 15.0
    retries: int = 5
    is_impatient: bool = False  # an application's start is waiting, and may have no network
    malformed: bool = False  # an address was left out, as pip would leave it
    problems: tuple[SetupError, ...] = ()  # with uv's configuration. They stop only `lock`
    passed_over: tuple[Finding, ...] = ()  # for `lock` to warn of

    def having(self, *roles: Role) -> list[Source]:
        return [source for source in self.places if source.role in roles]

    def named_by(self, name: str) -> list[Source]:
        """The indexes that this package names, under any marker."""
        named = [source.url for source in self.named.get(name, ())]
        return [source for source in self.places if source.url in named]

    def in_order_for(self, name: str) -> list[Source]:
        """Every source. The indexes that the package names come before the other indexes."""
        folders = takewhile(lambda source: source.role in (Role.WHEELHOUSE, Role.LINKS), self.places)
        return list(dict.fromkeys([*folders, *self.named_by(name), *self.places]))


def configured_sources(
    options: Options,
    prefix: str = sys.prefix,
    file_options: Sequence[tuple[str, str]] = (),
    *,
    application: Path | None = None,
    for_locking: bool = False,
) -> Sources:
    """`file_options` are those of a lock or a requirements file. `application` is what `--from` named."""
    pip, uv = pip_settings(prefix), UvConfig(application, reads_current_folder=options.host is None)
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
        default, losers, warnings = _strongest(_defaults(options.index_url, file["index-url"], pip, uv))
        found += uv.ranked
        if for_locking and (uv.ranked or any(source.is_uvs for source in default)):
            found += _parsed(file["extra-index-url"], Role.RANKED)  # to uv, any extra index precedes the default
        found += default + losers + uv.spare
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


def _defaults(flag: str | None, in_file: list[str], pip: Mapping[str, str], uv: UvConfig) -> dict[str, list[Source]]:
    """Each default index that is set, the strongest first, by the words for it. pip's extra indexes go with pip's."""
    extras = [] if in_file else pip.get("extra-index-url", "").split()
    if flag:
        return {"--index-url": _parsed([flag, *extras], Role.MERGED)}
    defaults = {}
    if uv.default is not None and uv.is_default_chosen:
        defaults["uv's default index"] = uv.default
    if in_file:
        defaults["the requirements' --index-url"] = _parsed(in_file[-1:], Role.MERGED)
    elif "index-url" in pip:
        defaults["pip's index"] = _parsed([pip["index-url"], *extras], Role.MERGED)
    elif uv.default is None:
        from pip._internal.models.index import PyPI  # pip has no public way to ask for it

        defaults["pip's index"] = _parsed([PyPI.simple_url, *extras], Role.MERGED)
    if uv.default is not None:
        defaults.setdefault("uv's default index", uv.default)
    if extras and "pip's index" not in defaults:
        defaults["pip's extra index"] = _parsed(extras, Role.MERGED)
    return defaults


def _strongest(defaults: Mapping[str, list[Source]]) -> tuple[list[Source], list[Source], list[Finding]]:
    """The default that wins; the others, as spare sources; and a warning for each of those that is elsewhere."""
    winner, *others = defaults
    losers, warnings = [], []
    for other in others:
        losers += [replace(source, role=Role.SPARE) for source in defaults[other]]
        if _addresses(defaults[other]).isdisjoint(_addresses(defaults[winner])):
            message = f"Packages were looked for at {winner}, and not at {other}."
            warnings.append(Finding("index_ignored", "warning", message, "To use that one, give it to --index-url."))
    return defaults[winner], losers, warnings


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


def invalid_setting(message: str) -> SetupError:
    return SetupError("pip_config_invalid", message, "Correct it. `pip config debug` shows where pip's settings are.")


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
