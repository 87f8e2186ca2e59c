"""Read a model of a known architecture into a `Network`, from which the fast back ends are built."""

from colbert_pyserini.encoder.architectures import bert, modernbert
from colbert_pyserini.encoder.architectures.network import Network
from colbert_pyserini.encoder.checkpoint.model import ColBERTModel

_READERS = dict.fromkeys(bert.MODULE_NAMES, bert.read_bert) | {"modernbert": modernbert.read_modernbert}


def read_network(model: ColBERTModel) -> Network | None:
    """Return None for an unknown architecture. A variant that computes something else fails the back end's check."""
    has_custom_code = not type(model.backbone).__module__.startswith("transformers.")
    read = _READERS.get(model.backbone.config.model_type)
    return None if has_custom_code or read is None else read(model)
