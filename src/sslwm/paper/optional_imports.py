"""Lazy imports of the libraries in the `paper` extra."""

from importlib import import_module
from typing import Any

from sslwm.errors import MissingExtraError


def import_optional(module_name: str) -> Any:
    """Return the module, or raise MissingExtraError with the install command if it is not installed."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError:
        raise MissingExtraError(f"This experiment's use of {module_name}", "paper") from None
