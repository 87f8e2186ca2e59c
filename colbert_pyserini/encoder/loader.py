"""`load_encoder`, through which every layer turns an `encoder` argument into an open encoder."""

import os

from colbert_pyserini.config.encoder import EncoderSettings
from colbert_pyserini.encoder.colbert import DEFAULT_CHECKPOINT, ColBERTEncoder
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.store.manifest import Encoding
from colbert_pyserini.utils.files import PathLike


def load_encoder(
    encoder: ColBERTEncoder | PathLike | None = None,
    settings: EncoderSettings | None = None,
    encoding: Encoding | None = None,
    *,
    passage_length: int | None = None,
) -> ColBERTEncoder:
    """Open a checkpoint, or validate an encoder that is already open.

    Args:
        encoder: A checkpoint's directory or hub name, or an open encoder. By default the checkpoint of `encoding`, or
            `DEFAULT_CHECKPOINT` if there is no `encoding`.
        settings: How to run the checkpoint. An open encoder keeps its device and precision.
        encoding: An index's record of how its passages were encoded. The encoder must have the same weights.
        passage_length: The number of tokens in a window. By default that of `encoding`, or else the checkpoint's.

    Returns:
        A new encoder, or `encoder` itself if it is already open.

    Raises:
        InputError: `encoder` has the wrong type; it is None and `encoding` names no checkpoint; or it is open with a
            `query_length` or `passage_length` other than the requested one.
        InvalidIndexError: The encoder's weights or dimension differ from those in `encoding`.
        SetupError: The checkpoint cannot be loaded, or the device is unavailable.
    """
    settings = settings or EncoderSettings()
    if encoder is None and (encoder := encoding.checkpoint if encoding else DEFAULT_CHECKPOINT) is None:
        raise InputError(
            "This index was built from vectors, with no checkpoint. To encode text, set `encoder` to the checkpoint "
            "that produced them."
        )
    if isinstance(encoder, ColBERTEncoder):
        query_length = encoder.tokenizer.resolve_query_length(settings.query_length)
        _check_length("query_length", query_length, encoder.query_length)
        _check_length("passage_length", passage_length, encoder.passage_length)
    elif isinstance(encoder, str | os.PathLike):
        if passage_length is None and encoding:
            passage_length = encoding.passage_length
        encoder = ColBERTEncoder(encoder, passage_length=passage_length, **settings.to_keywords())
    else:
        raise InputError(
            f"`encoder` must be a checkpoint's name or directory, or a ColBERTEncoder; got {encoder!r:.60}."
        )
    if encoding and (encoder.dim != encoding.dim or encoding.fingerprint not in (None, encoder.fingerprint)):
        raise InvalidIndexError(
            f"The checkpoint {encoder.checkpoint} is not the one that this index was built with "
            f"({encoding.checkpoint}, as it was then). Use that checkpoint, or build the index again."
        )
    return encoder


def _check_length(name: str, requested: int | str | None, actual: int | str | None) -> None:
    if requested not in (None, actual):
        raise InputError(
            f"The encoder is already open with {name}={actual!r}, but {name}={requested!r} is required. "
            f"Pass {name} to ColBERTEncoder."
        )
