"""Libraries that are installed only with an extra."""

from importlib import import_module
from types import ModuleType

from cellchoir.errors import InputError


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import a library, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs {module}, from the {extra!r} extra. In the cellchoir directory, run: pip install ".[{extra}]"'
        ) from error
