"""The settings that a checkpoint declares. They are cached as JSON, so the field names are a file format."""

import msgspec

from colbert_pyserini.store.manifest import Pooling


class Template(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens that surround a query or a passage, and the tokens whose vectors are dropped."""

    opening: tuple[int, ...]
    """The token ids before the text, usually `[CLS]` and the marker."""
    prompt: str
    """Text that is tokenized together with the user's, because its last space can belong to the first word."""
    closing: tuple[int, ...]
    """The token ids after the text, usually `[SEP]`."""
    strip: bool
    """Whether whitespace is stripped from both ends of the text."""
    skip_ids: tuple[int, ...]


class CheckpointSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that the tokenizer and the index need to know about a checkpoint."""

    fingerprint: str
    """A hash of the weights, the vocabulary and the markers."""
    export_key: str
    """A hash of every input to the cached exports and tokenizer."""
    dim: int
    position_limit: int
    query: Template
    passage: Template
    query_length: int
    """The length to which queries are padded, if `expansion_id` is set."""
    query_limit: int | None
    """The length at which the checkpoint's library truncates queries."""
    passage_length: int
    expansion_id: int | None
    """The token that pads queries, usually `[MASK]`. None if they are not padded."""
    attend_to_expansion: bool
    unknown_id: int | None
    pooling: Pooling | None = None
