"""Settings, each defined once for Python, the command line, the service, PyTerrier and provenance records."""

from colbert_pyserini.config.base import Settings, validate_value
from colbert_pyserini.config.encoder import EncoderSettings
from colbert_pyserini.config.search import (
    ALL_SETTINGS,
    MODE_SETTINGS,
    IndexConfig,
    Mode,
    SearchConfig,
    get_default_mode,
    get_mode_keywords,
    parse_all_modes,
    split_options,
)
from colbert_pyserini.config.sources import CacheSettings, SearcherSettings
from colbert_pyserini.config.stages import (
    BM25Settings,
    Count,
    DenseSettings,
    DepthSettings,
    EngineSettings,
    FeedbackSettings,
    Fusion,
    RerankSettings,
)

__all__ = [
    "ALL_SETTINGS",
    "MODE_SETTINGS",
    "BM25Settings",
    "CacheSettings",
    "Count",
    "DenseSettings",
    "DepthSettings",
    "EncoderSettings",
    "EngineSettings",
    "FeedbackSettings",
    "Fusion",
    "IndexConfig",
    "Mode",
    "RerankSettings",
    "SearchConfig",
    "SearcherSettings",
    "Settings",
    "get_default_mode",
    "get_mode_keywords",
    "parse_all_modes",
    "split_options",
    "validate_value",
]
