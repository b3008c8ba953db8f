"""Where wheels come from: pip's and uv's configuration, as the command line and the lock amend it."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from ..errors import SetupError
from ..messages import Finding
from ..options import Options
from .credentials import without_credentials
from .pip_config import pip_settings
from .source import Role, Source, as_url
from .uv_config import UvConfig

_MOST_RETRIES = 1000
_LONGEST_TIMEOUT = 86400


@dataclass(frozen=True)
class Sources:
    places: tuple[Source, ...]  # in the order to ask them
    named: Mapping[str, Sequence[Source]] = field(default_factory=dict)  # by the packages in `[tool.uv.sources]`
    mixes_indexes: bool = False  # uv is told to look past the first index that has a name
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
        return [source for source in self.named.get(name, ()) if source in self.places]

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
    file = _file_sources(file_options, for_locking)

    found: list[Source | None] = []  # None stands for a malformed address
    if options.wheelhouse:
        found += _parsed([str(_existing(options.wheelhouse))], Role.WHEELHOUSE)
    if not for_locking:
        found += _parsed(pip.get("find-links", "").split(), Role.LINKS)

    default = _default(options.index_url, file.default_index, pip, uv, for_locking)
    indexes_are_off = file.no_index or _is_on(pip, "no-index")
    if options.index_url or not indexes_are_off:
        found += _indexes(uv, default, file.extra_indexes, for_locking)
    elif not file.no_index:
        found += _parsed(file.extra_indexes, Role.MERGED)
    found += _parsed(file.find_links, Role.LINKS)
    found += uv.projects_links if for_locking else [*uv.projects_links, *uv.machines_links]

    return Sources(
        places=_usable_places(found, offline=options.offline),
        named=uv.named,
        mixes_indexes=bool(uv.ranked) and uv.strategy not in (None, "first-index"),
        offline=options.offline,
        trusted_hosts=(*pip.get("trusted-host", "").split(), *file.trusted_hosts, *uv.insecure_hosts),
        proxy=pip.get("proxy"),
        proxy_variables=not (pip.get("proxy") or _is_on(pip, "no-proxy-env")),
        cert=pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"),
        client_cert=pip.get("client-cert"),
        timeout=_number(pip, "timeout", 15, _LONGEST_TIMEOUT) or 15,
        retries=int(_number(pip, "retries", 5, _MOST_RETRIES)),
        is_impatient=options.host is not None,
        malformed=None in found,
        problems=tuple(uv.problems),
        passed_over=tuple(default.warnings),
    )


@dataclass(frozen=True)
class _FileSources:
    """What the options in a lock or a requirements file say."""

    default_index: list[str]  # one address, or none
    extra_indexes: list[str]
    find_links: list[str]
    trusted_hosts: list[str]
    no_index: bool


def _file_sources(file_options: Sequence[tuple[str, str]], for_locking: bool) -> _FileSources:
    """The file's last --index-url is a default index only `for_locking`. To install, each is an extra index."""

    def values(name: str) -> list[str]:
        return [value for option, value in file_options if option == name]

    if for_locking:
        default_index = values("index-url")[-1:]
        extra_indexes = values("extra-index-url")
    else:
        default_index = []
        extra_indexes = values("index-url") + values("extra-index-url")
    return _FileSources(
        default_index=default_index,
        extra_indexes=extra_indexes,
        find_links=values("find-links"),
        trusted_hosts=values("trusted-host"),
        no_index=bool(values("no-index")),
    )


def _usable_places(found: Sequence[Source | None], *, offline: bool) -> tuple[Source, ...]:
    """The sources that may be asked, each once, with the spare ones last."""
    places = []
    for source in found:
        if source and (source.is_local or not offline):
            places.append(source)
    places.sort(key=lambda source: source.role is Role.SPARE)
    return tuple(dict.fromkeys(places))


@dataclass(frozen=True)
class _Default:
    """The indexes that rank last: the default one and pip's extra ones. None stands for a malformed address."""

    sources: Sequence[Source | None]
    spare: Sequence[Source | None] = ()
    warnings: Sequence[Finding] = ()

    @property
    def is_uvs(self) -> bool:
        return any(source and source.is_uvs for source in self.sources)


def _indexes(uv: UvConfig, default: _Default, files_extras: list[str], for_locking: bool) -> list[Source | None]:
    """Every index, in the order of its rank."""
    extras = _parsed(files_extras, Role.MERGED)
    indexes: list[Source | None] = list(uv.ranked)
    if for_locking and (uv.ranked or default.is_uvs):  # to uv, any extra index precedes the default
        indexes += [*_in_role(extras, Role.RANKED), *default.sources]
    else:
        indexes += [*default.sources, *extras]
    return [*indexes, *uv.spare, *default.spare]


def _default(
    flag: str | None, files_index: list[str], pip: dict[str, str], uv: UvConfig, for_locking: bool
) -> _Default:
    """Chooses the default index.

    It is the first that is set: --index-url, uv's from the project or a variable, the file's, then pip's or uv's other.
    """
    pips_index: list[str] = []
    pips_extras: list[str] = []
    if not files_index:  # the file's index replaces pip's
        pips_index, pips_extras = _pips_indexes(pip, for_locking)

    if flag:
        return _Default(_parsed([flag, *pips_extras], Role.MERGED))
    if uv.is_default_chosen and uv.default is not None:
        return _overruled_by_uv(uv.default, files_index, pips_index + pips_extras)
    if files_index:
        return _Default(_parsed(files_index, Role.MERGED))
    if pips_index:
        return _between_pip_and_uv(_parsed(pips_index + pips_extras, Role.MERGED), uv, for_locking)
    if uv.default is not None:  # it is no index of pip's, so pip's extra ones serve only the names that it lacks
        role = Role.RANKED if for_locking and pips_extras else Role.MERGED
        return _Default([*_in_role(uv.default, role), *_parsed(pips_extras, Role.MERGED)])
    return _Default(_parsed([_default_index(), *pips_extras], Role.MERGED))


def _pips_indexes(pip: dict[str, str], for_locking: bool) -> tuple[list[str], list[str]]:
    """pip's index, if it has one, and its extra indexes. `for_locking`, the local extra ones are left out."""
    index = []
    if "index-url" in pip:
        index.append(pip["index-url"])
    extras = pip.get("extra-index-url", "").split()
    if for_locking:
        extras = [url for url in extras if url.startswith(("http:", "https:"))]
    return index, extras


def _overruled_by_uv(uvs: list[Source], files_index: list[str], pips_indexes: list[str]) -> _Default:
    """uv's default index wins, and the file's and pip's become spare ones."""
    others = [source for source in _parsed(files_index + pips_indexes, Role.MERGED) if source]
    warnings = []
    if others and _differ(uvs, others):
        whose = "The requirements' --index-url" if files_index else "pip's index"
        message = f"{whose} was not used: uv's default index is set too, and wins."
        warnings.append(Finding("index_ignored", "warning", message, "Remove one of the two."))
    return _Default(uvs, _in_role(others, Role.SPARE), warnings)


def _between_pip_and_uv(pips: list[Source | None], uv: UvConfig, for_locking: bool) -> _Default:
    """pip has an index, and the project sets no default for uv. To install, either will do: the hashes decide."""
    if not (for_locking and uv.default and _differ(uv.default, pips)):
        return _Default(pips)
    fix = "To lock from that one, give it to --index-url."
    if uv.is_of_a_project:
        message = f"pip's index was not used: uv's default index, {uv.default[0]}, wins."
        return _Default(uv.default, warnings=[Finding("index_ignored", "warning", message, fix)])
    message = f"uv's default index, {uv.default[0]}, was not used: pip has an index too, and this is no uv project."
    return _Default(pips, warnings=[Finding("index_ignored", "warning", message, fix)])


def _differ(these: Sequence[Source | None], those: Sequence[Source | None]) -> bool:
    """Whether no index is among both."""

    def addresses(sources: Sequence[Source | None]) -> set[str]:
        return {without_credentials(source.url).rstrip("/") for source in sources if source}

    return addresses(these).isdisjoint(addresses(those))


def _in_role(sources: Sequence[Source | None], role: Role) -> list[Source | None]:
    return [source and replace(source, role=role) for source in sources]


def _parsed(locations: list[str], role: Role) -> list[Source | None]:
    """A source for each location, or None for one that is neither an address nor a path."""
    is_index = role is Role.MERGED
    sources: list[Source | None] = []
    for location in locations:
        url = as_url(location, is_index)
        if url:
            sources.append(Source(url, is_index, role))
        else:
            sources.append(None)
    return sources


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


def _is_on(pip: dict[str, str], name: str) -> bool:
    return pip.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")


def _number(pip: dict[str, str], name: str, default: float, most: float) -> float:
    try:
        return min(most, max(0.0, float(pip.get(name, default))))
    except ValueError:
        raise SetupError(
            "pip_config_invalid", f"pip's `{name}` is not a number.", "Find it with `pip config debug`."
        ) from None
