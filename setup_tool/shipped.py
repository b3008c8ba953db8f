"""Where the default locks and the data tables are: inside an installed package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

LOCKS = _ROOT / "locks"
DATA = _ROOT / "data"
