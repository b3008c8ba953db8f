"""Where wheels come from: pip's configuration, as the command line and the lock amend it."""

import configparser
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import platformdirs

from ..errors import SetupError
from ..options import Options
from ..storage import read_text


class Source(msgspec.Struct, frozen=True):
    url: str
    is_index: bool  # otherwise a folder or a page of links

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")


class Sources(msgspec.Struct, frozen=True):
    places: tuple[Source, ...]  # in the order to ask them
    offline: bool = False
    trusted_hosts: tuple[str, ...] = ()
    proxy: str | None = None
    cert: str | None = None
    client_cert: str | None = None
    timeout: float = 15.0
    retries: int = 5


def configured_sources(
    options: Options,
    prefix: str = sys.prefix,
    lock_options: tuple[tuple[str, str], ...] = (),
    *,
    shared_only: bool = False,
) -> Sources:
    """`shared_only` leaves out the folders that this machine's pip knows and other machines would not."""
    pip = _pip_settings(prefix)

    def listed(name: str, *, is_index: bool) -> list[Source]:
        found = [_source(value, is_index) for value in pip.get(name, "").split()]
        return [source for source in found if not (shared_only and (source.is_local or not is_index))]

    places = [_source(str(_existing(options.wheelhouse)), False)] if options.wheelhouse else []
    places += listed("find-links", is_index=False)
    if options.index_url or pip.get("no-index", "").lower() not in ("1", "true", "yes", "on"):
        places.append(_source(options.index_url or pip.get("index-url") or _default_index(), True))
        places += listed("extra-index-url", is_index=True)
    # The hashes decide what is installed, so the lock author's sources can safely come last.
    places += [_source(url, "index" in name) for name, url in lock_options if name.endswith(("url", "links"))]
    no_index = ("no-index", "") in lock_options and not options.index_url
    places = [p for p in places if (p.is_local or not options.offline) and not (p.is_index and no_index)]
    trusted = [host for name, host in lock_options if name == "trusted-host"]
    return Sources(
        places=tuple(dict.fromkeys(places)),
        offline=options.offline,
        trusted_hosts=(*pip.get("trusted-host", "").split(), *trusted),
        proxy=pip.get("proxy"),
        cert=pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"),
        client_cert=pip.get("client-cert"),
        timeout=_number(pip, "timeout", 15),
        retries=int(_number(pip, "retries", 5)),
    )


def _default_index() -> str:
    from unearth import PackageFinder

    return PackageFinder().sources[0]["url"]


def _existing(wheelhouse: Path) -> Path:
    if not wheelhouse.is_dir():
        raise SetupError(
            "wheelhouse_missing",
            f"There is no folder {wheelhouse}.",
            "Point --wheelhouse at a folder of wheels, such as one that `imprint-setup bundle` made.",
        )
    return wheelhouse


def _source(location: str, is_index: bool) -> Source:
    if "://" not in location and not location.startswith("file:"):
        return Source(Path(os.path.abspath(os.path.expanduser(location))).as_uri(), is_index)
    try:
        parts = urlsplit(location)
        valid = parts.scheme == "file" or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0)
    except ValueError:
        valid = False
    if not valid:  # not quoted: a malformed address can hide a password anywhere
        raise SetupError(
            "pip_config_invalid",
            "An index or find-links address is not a valid http, https or file URL.",
            "Check --index-url and `pip config debug`. Special characters in a password need %-encoding.",
        )
    return Source(location, is_index)


def _number(pip: dict[str, str], name: str, default: float) -> float:
    try:
        return max(0.0, float(pip.get(name, default)))
    except ValueError:
        raise SetupError(
            "pip_config_invalid", f"pip's `{name}` is not a number.", "Find it with `pip config debug`."
        ) from None


def _pip_settings(prefix: str) -> dict[str, str]:
    """What `pip install` would use in that environment. Asking pip would cost a quarter of a second."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in filter(os.path.isfile, _pip_files(prefix)):
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(read_text(path, megabytes=1))
        except PermissionError:
            continue
        except configparser.Error:  # its text would quote the line, password and all
            raise SetupError(
                "pip_config_invalid", f"{path} is not a valid pip configuration.", "Correct or remove it."
            ) from None
        for section in filter(parser.has_section, sections):
            sections[section].update(_normalized(dict(parser.items(section))))
    variables = {name[4:]: value for name, value in os.environ.items() if name.startswith("PIP_")}
    return sections["global"] | sections["install"] | _normalized(variables)


def _normalized(settings: dict[str, str]) -> dict[str, str]:
    return {
        name.lower().replace("_", "-").removeprefix("--").removeprefix("default-"): value.strip()
        for name, value in settings.items()
        if value.strip()
    }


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
