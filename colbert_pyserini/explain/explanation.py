"""The explanation of one passage's score."""

from collections.abc import Sequence
from types import ModuleType

import msgspec
import numpy as np

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.explain.breakdown import Breakdown, Match, Part, Token
from colbert_pyserini.kernels.maxsim_reference import maxsim
from colbert_pyserini.store.manifest import Encoding
from colbert_pyserini.utils.files import PathLike, replace_atomically


class Explanation(Breakdown, frozen=True):
    """A score decomposed by query token. `str` formats it as a table, and a notebook displays its heat map."""

    def to_json(self) -> str:
        """Return all fields as a JSON object."""
        return msgspec.json.encode(self).decode()

    def to_html(self) -> str:
        """Return the heat map as a self-contained web page."""
        return _import_views().render_heat_map(self)

    def write_html(self, path: PathLike) -> None:
        """Write `to_html()` to the file `path`, atomically."""
        with replace_atomically(path) as temp_path:
            temp_path.write_text(self.to_html(), encoding="utf-8")

    def __str__(self) -> str:
        return _import_views().render_plain_text(self)

    def _repr_html_(self) -> str:
        return _import_views().render_heat_map_frame(self)


def _import_views() -> ModuleType:
    from colbert_pyserini.explain import views  # Lazy: jinja2 and rich are slow to import.

    return views


def explain(
    encoder: ColBERTEncoder,
    query: str,
    vectors: np.ndarray,
    docid: str,
    text: str,
    windows: list[np.ndarray],
    encoding: Encoding,
    parts: list[Part],
    feedback: Sequence[str],
) -> Explanation:
    """Return the explanation of a passage's score.

    Args:
        encoder: Provides the tokens of `query` and `text`.
        query: The query's text.
        vectors: The query's vectors.
        docid: The passage's id.
        text: The passage's text.
        windows: The passage's stored vectors, by window, so that the score equals the one that a search returns.
        encoding: How the index encoded its passages.
        parts: The contributions to a fused score. Empty for MaxSim alone.
        feedback: The docid behind each vector that feedback appended to the query.
    """
    window = int(np.argmax([maxsim(vectors, window_vectors) for window_vectors in windows]))
    similarities = vectors @ windows[window].T
    spans, best = encoder.passage_tokens(text, encoding.long_passages), similarities.argmax(axis=1)
    counts, stored = np.array(list(map(len, spans))), np.array(list(map(len, windows)))
    if np.array_equal(counts, stored):
        tokens = [Token(*span) for span in spans[window]]
    elif (
        text and encoding.pooling and encoding.pooling.can_produce(stored, counts) and hasattr(encoder, "encode_window")
    ):
        tokens = [Token(*span) for span in spans[window]]
        unpooled = encoder.encode_window(text, encoding.long_passages, window)
        assignments = _assign_tokens_to_pooled_vectors(unpooled, windows[window])
        # Among the tokens pooled into the best vector, the match is the one most similar to the query token.
        best = np.where(assignments == best[:, None], vectors @ unpooled.T, -np.inf).argmax(axis=1)
        similarities = similarities[:, assignments]
    else:  # Vectors that were computed elsewhere, or a Lucene index with no text.
        tokens = [Token(f"[vector {number}]", 0, 0) for number in range(similarities.shape[1])]
    feedback_tokens = [f"[from {source}]" for source in feedback]
    if len(names := [*encoder.query_tokens(query), *feedback_tokens]) != len(vectors):  # Vectors of another encoder.
        names = [f"[vector {number}]" for number in range(len(vectors))]
    added = {*encoder.query_tokens(""), *feedback_tokens}
    matches = [
        Match(token, tokens[column], float(row[column]), token in added)
        for token, row, column in zip(names, similarities, best, strict=True)
    ]
    score = sum(match.contribution for match in matches)
    parts = parts or [Part("MaxSim", score, score)]
    total = sum(part.contribution for part in parts)
    return Explanation(
        query, docid, text, total, parts, score, matches, window, len(windows), tokens, similarities.tolist()
    )


def _assign_tokens_to_pooled_vectors(unpooled: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Return the index of the pooled vector that represents each token. Every pooled vector gets at least one token."""
    from scipy.optimize import linear_sum_assignment

    similarities = pooled @ unpooled.T / np.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-9, None)
    assignments = similarities.argmax(axis=0)
    pooled_indices, tokens = linear_sum_assignment(similarities - similarities.max(axis=0), maximize=True)
    assignments[tokens] = pooled_indices
    return assignments
