"""Re-ranking the texts in a frame, with no index."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, override

import numpy as np
import pandas as pd
import pyterrier as pt

from colbert_pyserini.config import EncoderSettings, RerankSettings
from colbert_pyserini.errors import InputError
from colbert_pyserini.pyterrier.frames import LabeledTransformer, RowsByDocid, rerank_frame
from colbert_pyserini.records import Hit
from colbert_pyserini.utils.files import PathLike

if TYPE_CHECKING:
    from colbert_pyserini.encoder import ColBERTEncoder

_ENCODER_KEYWORDS = ("passage_length", *EncoderSettings.get_fields())


class TextScorer(LabeledTransformer):
    """Orders results by the MaxSim of their text. Each argument is also a parameter for `set_parameter`.

    Args:
        encoder: A checkpoint's name or directory, by default ColBERTv2, or an open encoder.
        text_field: The column that contains the text.
        bm25_weight: The weight with which the column `score` is added to MaxSim.
        verbose: Whether to show the progress of encoding.
        **options: `device`, `precision`, `query_length`, `passage_length` and `trust_remote_code`, for a checkpoint.

    Raises:
        InputError: An option is unknown or invalid, or is passed with an open encoder.
    """

    def __init__(
        self,
        encoder: "ColBERTEncoder | PathLike | None" = None,  # noqa: UP037  PyTerrier evaluates this signature.
        *,
        text_field: str = "text",
        bm25_weight: float = 0,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        self.text_field, self.bm25_weight, self.verbose = text_field, bm25_weight, verbose
        self._load_encoder(encoder, options)

    def _load_encoder(self, encoder: Any, options: dict[str, Any]) -> None:
        from colbert_pyserini.encoder import ColBERTEncoder, load_encoder

        if unknown := options.keys() - _ENCODER_KEYWORDS:
            raise InputError(f"TextScorer has no setting {min(unknown)}. It has {', '.join(_ENCODER_KEYWORDS)}.")
        if isinstance(encoder, ColBERTEncoder) and (names := [name for name in options if options[name] is not None]):
            raise InputError(f"{min(names)} cannot be changed on an open encoder. Pass the checkpoint's name instead.")
        settings = EncoderSettings.from_keywords(options)
        self._model = load_encoder(encoder, settings, passage_length=options.get("passage_length"))
        self._encoder, self._options = encoder, options  # PyTerrier copies a transformer from these attributes.
        self._cache: tuple[object, list[list[float]]] = None, []

    def __getattr__(self, name: str) -> Any:
        if name == "encoder":
            return self._encoder
        if name in _ENCODER_KEYWORDS:
            return self._options.get(name)
        raise AttributeError(f"TextScorer has no parameter {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bm25_weight":
            super().__setattr__(name, RerankSettings.from_keywords({name: value}).bm25_weight)
        elif name != "encoder" and name not in _ENCODER_KEYWORDS:
            super().__setattr__(name, value)
        elif value != getattr(self, name):  # A grid search sets every parameter for each of its points.
            arguments = {"encoder": self._encoder, **self._options, name: value}
            self._load_encoder(arguments.pop("encoder"), arguments)

    @override
    def transform(self, inp: pd.DataFrame) -> pd.DataFrame:
        pt.validate.result_frame(inp, ["query", self.text_field, *["score"] * bool(self.bm25_weight)], context=self)
        texts, input_scores = inp[self.text_field].tolist(), np.zeros(len(inp))
        _check_column(inp, self.text_field, np.array([isinstance(text, str) for text in texts]))
        if self.bm25_weight:
            input_scores = pd.to_numeric(inp["score"], errors="coerce").to_numpy(float)
            _check_column(inp, "score", np.isfinite(input_scores))

        def rerank(queries: list[str], groups: list[RowsByDocid]) -> Iterator[list[Hit]]:
            text_lists = [[texts[row] for row in rows.values()] for rows in groups]
            for rows, scores in zip(groups, self._score_texts(queries, text_lists), strict=True):
                fused = scores + self.bm25_weight * input_scores[list(rows.values())]
                yield sorted(map(Hit, rows, fused.tolist(), strict=True), key=lambda hit: -hit.score)

        return rerank_frame(inp, rerank)

    def _score_texts(self, queries: list[str], text_lists: list[list[str]]) -> list[list[float]]:
        """Return each query's scores. Those of the last frame are cached, so another weight encodes nothing."""
        key, scores = self._cache
        if key != (queries, text_lists):
            scores = self._model.score_texts(queries, text_lists, verbose=self.verbose and bool(queries))
            if queries:  # PyTerrier inspects a transformer by passing it empty frames.
                self._cache = (queries, text_lists), scores
        return scores

    def __repr__(self) -> str:
        return "ColBERT(text)"


def _check_column(frame: pd.DataFrame, column: str, is_valid: np.ndarray) -> None:
    if not is_valid.all():
        row = frame.iloc[int(is_valid.argmin())]
        raise InputError(f"The {column} of {row['docno']} is {row[column]!r:.60}. Fill it in, or drop the row.")
