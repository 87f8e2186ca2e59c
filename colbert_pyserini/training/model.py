"""The model that training starts from."""

import string

from sentence_transformers import MultiVectorEncoder
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from tokenizers import AddedToken
from transformers import set_seed

from colbert_pyserini.encoder.checkpoint.modules import load_modules
from colbert_pyserini.encoder.checkpoint.reader import load_checkpoint
from colbert_pyserini.encoder.checkpoint.source import get_local_source
from colbert_pyserini.errors import InputError
from colbert_pyserini.training.settings import TrainingSettings

# The paper's choices, for a base model.
MARKERS = {"query": "[unused0]", "document": "[unused1]"}
QUERY_LENGTH = 32
PASSAGE_LENGTH = 180


def load_initial_model(name: str, settings: TrainingSettings, trust_remote_code: bool = False) -> MultiVectorEncoder:
    """Load a ColBERT checkpoint, or a base model with a random projection and the paper's settings."""
    try:
        load_checkpoint(name, trust_remote_code=trust_remote_code)
        is_colbert = True
    except InputError:
        is_colbert = False
    set_seed(settings.seed)
    model = load_modules(name, trust_remote_code=trust_remote_code, source=get_local_source(name))
    if not is_colbert:
        _apply_paper_settings(model)

    transformer = model[0]
    limit = transformer.auto_model.config.max_position_embeddings
    for name, length in (("query_length", settings.query_length), ("passage_length", settings.passage_length)):
        if length is not None and not 4 <= length <= limit:
            raise InputError(f"{name} is {length}. This model accepts 4 to {limit:,} tokens.")
    transformer.document_length = settings.passage_length or transformer.document_length
    if expansion := transformer.query_expansion:
        # `min` pads short queries and does not truncate long ones, as in searching.
        transformer.query_length = None
        length = settings.query_length or expansion["length"]
        transformer.query_expansion = expansion | {"strategy": "min", "length": length}
    elif settings.query_length:
        transformer.query_length = settings.query_length
    return model


def _apply_paper_settings(model: MultiVectorEncoder) -> None:
    transformer, tokenizer = model[0], model.tokenizer
    vocabulary = tokenizer.get_vocab()
    if all(marker in vocabulary for marker in MARKERS.values()):
        tokenizer.add_tokens([AddedToken(marker, normalized=False, special=True) for marker in MARKERS.values()])
        model.prompts = {task: f"{marker} " for task, marker in MARKERS.items()}
    transformer.document_length = min(PASSAGE_LENGTH, transformer.max_seq_length)
    if tokenizer.mask_token:
        transformer.query_expansion = {"strategy": "min", "attend": False, "length": QUERY_LENGTH}
    for module in model:
        if isinstance(module, MultiVectorMask):
            module.skiplist_words = [character for character in string.punctuation if character in vocabulary]
            module.resolve_with_tokenizer(tokenizer)
