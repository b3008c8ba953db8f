"""Importing this loads the whole tool and builds its models. The fork server of `forked.py` does it once."""

import gc
import importlib
import pkgutil

import setup_tool
from setup_tool.documents.base import Model

_FOR_OTHER_PROCESSES = ("setup_tool.__main__", "setup_tool.locking.compile_child", "setup_tool.user_python.")


def _build(model):
    model.model_rebuild()
    for subclass in model.__subclasses__():
        _build(subclass)


for _module in pkgutil.walk_packages(setup_tool.__path__, "setup_tool."):
    if not _module.name.startswith(_FOR_OTHER_PROCESSES):
        importlib.import_module(_module.name)
_build(Model)
gc.freeze()
