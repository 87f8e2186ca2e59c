"""Inspecting callables that users pass in."""

import inspect
import sys
from collections.abc import Callable


def has_parameter(function: Callable[..., object], name: str) -> bool:
    """Return whether `function` declares a parameter `name`. False for an extension function with no signature."""
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            # By default annotations are evaluated, which raises NameError for a name imported under TYPE_CHECKING.
            return name in inspect.signature(function, annotation_format=Format.STRING).parameters
        return name in inspect.signature(function).parameters
    except ValueError:
        return False
