"""Validation of the arguments that are not settings: paths, collections and encoders."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from colbert_pyserini.errors import InputError
from colbert_pyserini.store.manifest import resolve_index_path


def validate_signature[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `InputError`, not `TypeError`, for an unknown keyword or a missing argument."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{function.__name__}: {error}. It takes {', '.join(signature.parameters)}.") from None
        return function(*args, **kwargs)

    return call


def validate_path(name: str, value: Any) -> Path:
    """Return the argument `name` as a resolved path. Raise `InputError` if `value` is blank or not a valid path."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise InputError(f"{name} must be a path or a name; got {value!r:.60}.")
    return resolve_index_path(value, name)


def validate_source(name: str, value: Any, other_types: Any = NoneType) -> None:
    """Raise `InputError` unless the argument `name` is a valid path, or a non-string instance of `other_types`."""
    if isinstance(value, str | os.PathLike):
        validate_path(name, value)
    elif not isinstance(value, other_types):
        type_names = " or ".join(other.__name__ for other in get_args(other_types) or [other_types])
        raise InputError(f"{name} must be a path, a name, or of the type {type_names}; got {value!r:.60}.")
