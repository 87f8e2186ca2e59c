import inspect
import re
from annotationlib import Format

import pytest

import colbert_pyserini

PUBLIC_FUNCTIONS = [name for name in colbert_pyserini.__all__ if name.islower()]


@pytest.mark.parametrize("name", colbert_pyserini.__all__)
def test_public_name_resolves_to_a_documented_definition(name):
    value = getattr(colbert_pyserini, name)
    assert value.__name__ == name and value.__doc__


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_documents_every_parameter_and_its_errors(name):
    function = getattr(colbert_pyserini, name)
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    documented = re.findall(r"^ {4}\**(\w+):", inspect.getdoc(function), re.MULTILINE)
    assert set(parameters) <= set(documented) and "Raises:" in function.__doc__
