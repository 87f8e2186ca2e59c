"""Markdown documents, with YAML, TOML or JSON front matter."""

import json
import re
import tomllib
from datetime import date
from functools import partial
from typing import Any, override

import yaml
from frontmatter.default_handlers import BaseHandler, JSONHandler
from ruamel.yaml.resolver import VersionedResolver

from colbert_pyserini.errors import InputError
from colbert_pyserini.metadata.value_types import attach_source, convert_value
from colbert_pyserini.readers.text import Document
from colbert_pyserini.readers.text import read_document as read_text_document

MAX_FRONT_MATTER_CHARACTERS = 20_000
_YAML_DELIMITER = re.compile(r"(?:\A---(?: ?ya?ml|[ \t]+#.*+)?|(?<=\n)(?:---|\.\.\.))[^\S\n]*$", re.MULTILINE)
_ONE_LINE_JSON = re.compile(r'\A\{([ \t]*".*)\}[ \t]*$', re.MULTILINE)
_FIELD = re.compile(r"^[ \t]*[\w\"'.-]+ ?[:=](?!//)", re.MULTILINE)


class _Yaml12Loader(yaml.CSafeLoader):
    """libyaml's parser, with YAML 1.2's scalars. By PyYAML's default rules, `NO` is false and `12:30` is 750."""

    yaml_implicit_resolvers = VersionedResolver((1, 2)).versioned_resolver

    @override
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node in self.constructed_objects:  # A few aliases can expand to billions of values.
            raise ValueError("aliases (*name) are not supported")
        is_number = node.tag.endswith((":int", ":float"))
        if node.tag.endswith((":value", ":merge")) or (is_number and re.match(r"[-+]?0\d|.*_", node.value)):
            return node.value
        value = super().construct_object(node, deep=True)
        if isinstance(value, dict) and len(value) < len(node.value):
            raise ValueError("a field is duplicated")
        return attach_source(value, node.value) if is_number else value


_LOADERS: dict[Any, Any] = {
    BaseHandler(_YAML_DELIMITER): partial(yaml.load, Loader=_Yaml12Loader),
    BaseHandler(re.compile(r"^\+\+\+[^\S\n]*$", re.MULTILINE)): tomllib.loads,
    JSONHandler(): json.loads,
}


def read_document(path: str) -> Document:
    """Return the title and the unrendered Markdown, so that excerpts match the file, and the front matter's fields."""
    metadata, body = split_front_matter(read_text_document(path)[0])
    if isinstance(title := metadata.get("title"), int | float | date):  # Such as `404` or `2024-05-01`.
        title = metadata["title"] = convert_value(title, "text")
    return f"{title}\n\n{body}" if isinstance(title, str) else body, metadata


def split_front_matter(text: str) -> tuple[dict[str, Any], str]:
    """Return the fields and the body. Invalid front matter raises `InputError`, since a filter may depend on it."""
    document = _ONE_LINE_JSON.sub(r"{\n\1\n}", text.lstrip())  # JSONHandler needs each brace on its own line.
    head = document[:MAX_FRONT_MATTER_CHARACTERS]
    if not (handler := next((handler for handler in _LOADERS if handler.detect(head)), None)):
        return {}, text
    block = head.partition("\n")[2].strip().partition("\n\n")[0]
    try:
        if len(handler.FM_BOUNDARY.findall(head)) < 2:
            raise ValueError(f"no closing delimiter within {MAX_FRONT_MATTER_CHARACTERS:,} characters")
        block, body = handler.split(document)
        if not isinstance(fields := _LOADERS[handler](block) if block.strip() else {}, dict):
            raise ValueError("expected lines of `name: value`")
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
        line_count = sum(line[:1] not in " \t#-" for line in block.splitlines()) or 1
        if not _FIELD.search(block.strip().partition("\n\n")[0]) and 2 * len(_FIELD.findall(block)) < line_count:
            return {}, text  # Prose after a horizontal rule.
        line = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"invalid front matter: {line}{getattr(error, 'problem', None) or error}") from None
    return fields, body.lstrip("\n")
