"""Public names that are imported on first use, so that ``--help`` does not wait for PyTorch."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a module's ``__getattr__`` and ``__dir__``; ``homes`` has each name's submodule."""

    def getattr_(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"{package}.{homes[name]}")
        return module if name == homes[name] else getattr(module, name)

    def dir_() -> list[str]:
        module = sys.modules[package]
        return [*module.__all__, *(name for name in vars(module) if name.startswith("__"))]

    return getattr_, dir_
