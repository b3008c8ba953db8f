"""Where the default locks, their requirements and the data tables are: in the package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

LOCKS = _ROOT / "locks"
REQUIREMENTS = _ROOT / "requirements"
DATA = _ROOT / "data"
