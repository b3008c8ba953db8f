"""What `pip install` would use in an environment. Asking pip would cost a quarter of a second."""

import configparser
import os
import sys
from pathlib import Path

import platformdirs

from .._plumbing.files import read_text
from ..errors import SetupError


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
