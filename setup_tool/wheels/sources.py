"""Where wheels come from: pip's and uv's configuration, as the command line and the lock amend it."""

import configparser
import os
import sys
from collections.abc import Mapping, Sequence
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

_MOST_RETRIES = 1000
_LONGEST_TIMEOUT = 86400


@dataclass(frozen=True)
class Sources:
    places: tuple[Source, ...]  # in the order to ask them
    named: Mapping[str, Sequence[Source]] = field(default_factory=dict)  # by the packages in `[tool.uv.sources]`
    only_uv_can_rank: bool = False  # as under an `index-strategy`
    offline: bool = False
    trusted_hosts: tuple[str, ...] = ()
    proxy: str | None = None
    proxy_variables: bool = True
    cert: str | None = None
    client_cert: str | None = None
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
    """`file_options` are those of a lock or a requirements file. `application` is what `--from` named.

    To install, the file's sources come last: the hashes decide what is installed. `for_locking`, the sources decide
    what is pinned. So the file's index replaces pip's, and the folders that only this machine knows are left out.
    """
    pip = pip_settings(prefix)
    uv = UvConfig(application, reads_current_folder=options.host is None)
    file = {name: [value for option, value in file_options if option == name] for name, _ in file_options}

    found: list[Source | None] = []  # None stands for a malformed address
    warnings: list[Finding] = []
    if options.wheelhouse:
        found += _parsed([str(_existing(options.wheelhouse))], Role.WHEELHOUSE)
    if not for_locking:
        found += _parsed(pip.get("find-links", "").split(), Role.LINKS)
    extras = ([] if for_locking else file.get("index-url", [])) + file.get("extra-index-url", [])
    if options.index_url or not ("no-index" in file or is_on(pip, "no-index")):
        files_index = file.get("index-url", [])[-1:] if for_locking else []
        default, warnings = _default(options.index_url, files_index, pip, uv, for_locking)
        found += uv.ranked
        if for_locking and (uv.ranked or any(each and each.is_uvs and each.role is not Role.SPARE for each in default)):
            found += _parsed(extras, Role.RANKED)  # to uv, any extra index precedes the default
        found += [*default, *_parsed(extras, Role.MERGED), *uv.spare]
    elif "no-index" not in file:
        found += _parsed(extras, Role.MERGED)
    found += _parsed(file.get("find-links", []), Role.LINKS)
    found += uv.projects_links if for_locking else [*uv.projects_links, *uv.machines_links]

    insecure_hosts = [host.rpartition("://")[2].partition("/")[0] for host in uv.insecure_hosts]
    return Sources(
        places=_usable_places(found, offline=options.offline),
        named=uv.named,
        only_uv_can_rank=uv.has_an_order_of_its_own,
        offline=options.offline,
        trusted_hosts=(*pip.get("trusted-host", "").split(), *file.get("trusted-host", []), *insecure_hosts),
        proxy=pip.get("proxy"),
        proxy_variables=not (pip.get("proxy") or is_on(pip, "no-proxy-env")),
        cert=pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"),
        client_cert=pip.get("client-cert"),
        timeout=_number(pip, "timeout", 15, _LONGEST_TIMEOUT) or 15,
        retries=int(_number(pip, "retries", 5, _MOST_RETRIES)),
        is_impatient=options.host is not None,
        malformed=None in found,
        problems=tuple(uv.problems),
        passed_over=tuple(warnings),
    )


def _usable_places(found: Sequence[Source | None], *, offline: bool) -> tuple[Source, ...]:
    """The sources that may be asked, with the spare ones last. Each counts once, in its first role."""
    places: dict[tuple[str, bool], Source] = {}
    for source in sorted(filter(None, found), key=lambda source: source.role is Role.SPARE):
        if source.is_local or not offline:
            places.setdefault((source.url, source.is_index), source)
    return tuple(places.values())


def _default(
    flag: str | None, files_index: list[str], pip: dict[str, str], uv: UvConfig, for_locking: bool
) -> tuple[list[Source | None], list[Finding]]:
    """The default index with pip's extra ones, and a warning for each other default, which becomes a spare source."""
    extras = [] if files_index else pip.get("extra-index-url", "").split()
    if for_locking:
        extras = [url for url in extras if url.startswith(("http:", "https:"))]
    if flag:
        return _parsed([flag, *extras], Role.MERGED), []

    defaults: dict[str, Sequence[Source | None]] = {}  # the strongest first
    if uv.default is not None and uv.is_default_chosen:
        defaults["uv's default index"] = uv.default
    if files_index:
        defaults["the requirements' --index-url"] = _parsed(files_index, Role.MERGED)
    elif "index-url" in pip:
        defaults["pip's index"] = _parsed([pip["index-url"], *extras], Role.MERGED)
    if uv.default is not None:
        defaults.setdefault("uv's default index", uv.default)
    if not defaults:
        return _parsed([_default_index(), *extras], Role.MERGED), []
    if extras and "pip's index" not in defaults:
        defaults["pip's extra index"] = _parsed(extras, Role.MERGED)

    winner, *others = defaults
    sources, warnings = list(defaults[winner]), []
    for other in others:
        sources += [source and replace(source, role=Role.SPARE) for source in defaults[other]]
        if _addresses(defaults[other]).isdisjoint(_addresses(defaults[winner])):
            message = f"Packages were looked for at {winner}, and not at {other}."
            warnings.append(Finding("index_ignored", "warning", message, "To use that one, give it to --index-url."))
    return sources, warnings


def _addresses(sources: Sequence[Source | None]) -> set[str]:
    return {without_credentials(source.url).rstrip("/") for source in sources if source}


def _parsed(locations: list[str], role: Role) -> list[Source | None]:
    """A source for each location, or None for one that is neither an address nor a path."""
    is_index = role not in (Role.WHEELHOUSE, Role.LINKS)
    urls = [as_url(location, is_index) for location in locations]
    return [Source(url, is_index, role) if url else None for url in urls]


def _default_index() -> str:
    from pip._internal.models.index import PyPI  # pip has no public way to ask for it

    return str(PyPI.simple_url)


def _existing(wheelhouse: Path) -> Path:
    if not wheelhouse.is_dir():
        raise SetupError(
            "wheelhouse_missing",
            f"There is no folder {wheelhouse}.",
            "Point --wheelhouse at a folder of wheels, such as one that `imprint-setup bundle` made.",
        )
    return wheelhouse


def _number(pip: dict[str, str], name: str, default: float, most: float) -> float:
    try:
        return min(most, max(0.0, float(pip.get(name, default))))
    except ValueError:
        raise SetupError(
            "pip_config_invalid", f"pip's `{name}` is not a number.", "Find it with `pip config debug`."
        ) from None


def pip_settings(prefix: str) -> dict[str, str]:
    """An empty value undoes what a weaker file set in the same section."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in filter(os.path.isfile, _pip_files(prefix)):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(_text_of(path))
        except PermissionError:
            continue
        except configparser.Error:  # its text would quote the line, password and all
            raise SetupError(
                "pip_config_invalid", f"{path} is not a valid pip configuration.", "Correct or remove it."
            ) from None
        for section in filter(parser.has_section, sections):
            sections[section].update({_normal(name): value for name, value in parser.items(section)})
    variables = {_normal(name[4:]): value for name, value in os.environ.items() if name.startswith("PIP_")}
    settings = {}
    for layer in (sections["global"], sections["install"], variables):
        settings.update({name: value.strip() for name, value in layer.items() if value.strip()})
    return settings


def _text_of(path: Path) -> str:
    if os.name == "nt":  # pip reads it in the ANSI code page, so that is how a path in it is spelled
        return path.read_text(encoding="locale", errors="replace")
    return read_text(path, megabytes=1)


def _normal(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--").removeprefix("default-")


def _pip_files(prefix: str) -> list[Path]:
    """pip's documented configuration files, weakest first."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    name, home = "pip.ini" if os.name == "nt" else "pip.conf", Path(os.path.expanduser("~"))
    folders = [*map(Path, platformdirs.site_config_dir("pip", False, multipath=True).split(os.pathsep))]
    if sys.platform == "linux":
        folders.append(Path("/etc"))
    if not (named and os.path.exists(named)):
        folders.append(home / ("pip" if os.name == "nt" else ".pip"))
        if sys.platform == "darwin":
            folders.append(home / ".config" / "pip")
        folders.append(platformdirs.user_config_path("pip", False, roaming=True))
    return [folder / name for folder in (*folders, Path(prefix))] + ([Path(named)] if named else [])
