"""Settings for sources of candidates and passages other than a built index."""

from dataclasses import dataclass
from typing import Literal, override

from colbert_pyserini.config.base import Settings, setting
from colbert_pyserini.config.stages import Positive
from colbert_pyserini.errors import InputError


@dataclass(frozen=True)
class CacheSettings(Settings):
    """How passages are encoded on demand. None stands for the cache's value."""

    passage_length: Positive | None = setting(None, "On demand: the tokens in a window. By default the checkpoint's.")
    long_passages: Literal["split", "cut"] | None = setting(
        None, "On demand: split a longer passage into windows (the default), or cut it as published work does."
    )


_KEYWORDS_BY_SWITCH = {
    "impact": ("query_encoder", "onnx_encoder", "min_idf"),
    "faiss_index": (
        *("query_encoder", "encoded_queries", "encoder_class", "tokenizer", "pooling", "l2_norm", "query_prefix"),
        *("max_length", "pca_model", "ef_search"),
    ),
}


@dataclass(frozen=True)
class SearcherSettings(Settings):
    """The flags with which Pyserini's commands open an impact or FAISS index. Python code passes the searcher."""

    impact: bool = setting(False, "The --lucene-index contains impacts, as from SPLADE or uniCOIL.")
    faiss_index: str | None = setting(None, "Take candidates from this Pyserini FAISS index: a directory or a name.")
    query_encoder: str | None = setting(None, "Impact or FAISS: the first stage's encoder, Pyserini's --encoder.")
    onnx_encoder: str | None = setting(None, "Impact: one of Anserini's ONNX encoders instead.")
    min_idf: int = setting(0, "Impact: leave out terms of this IDF or less. By default 0.")
    encoded_queries: str | None = setting(None, "FAISS: Pyserini's encoded queries, instead of an encoder.")
    encoder_class: str | None = setting(None, "FAISS: the encoder's class. By default it follows from its name.")
    tokenizer: str | None = setting(None, "FAISS: the encoder's tokenizer, if it is elsewhere.")
    pooling: Literal["cls", "mean", "last", "eos"] = setting("cls", "FAISS: the encoder's pooling. By default cls.")
    l2_norm: bool = setting(False, "FAISS: normalize a query's vector to unit length.")
    query_prefix: str | None = setting(None, "FAISS: a text to put before each query.")
    max_length: Positive = setting(256, "FAISS: the maximum tokens in a query, for some encoders. By default 256.")
    pca_model: str | None = setting(None, "FAISS: a PCA model that reduces a query's vector.")
    ef_search: Positive | None = setting(None, "FAISS: how widely an HNSW index is searched.")

    def __post_init__(self) -> None:
        super().__post_init__()
        pairs = ("impact", "faiss_index"), ("query_encoder", "onnx_encoder"), ("query_encoder", "encoded_queries")
        for pair in pairs:
            if all(getattr(self, name) for name in pair):
                raise InputError(f"Pass {format_flag(pair[0])} or {format_flag(pair[1])}, not both.")
        for name in self.get_fields().keys() - self.to_keywords().keys():
            if getattr(self, name) != getattr(SearcherSettings, name):
                switches = [format_flag(switch) for switch, keywords in _KEYWORDS_BY_SWITCH.items() if name in keywords]
                raise InputError(f"{format_flag(name)} has no meaning without {' or '.join(switches)}.")
        if self.faiss_index and not (self.query_encoder or self.encoded_queries):
            raise InputError(
                "--faiss-index needs --query-encoder, which is Pyserini's --encoder, or --encoded-queries."
            )

    @override
    def to_keywords(self) -> dict[str, object]:
        """Return only the keywords that the first stage uses."""
        switches = [switch for switch in _KEYWORDS_BY_SWITCH if getattr(self, switch)]
        return {name: getattr(self, name) for switch in switches for name in (switch, *_KEYWORDS_BY_SWITCH[switch])}


def format_flag(keyword: str) -> str:
    """Return the command-line flag for `keyword`."""
    return f"--{keyword.replace('_', '-')}"
