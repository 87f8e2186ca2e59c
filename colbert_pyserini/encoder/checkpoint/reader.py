"""Read and validate a ColBERT checkpoint, and compute its fingerprint."""

import json
from dataclasses import dataclass

import torch
import transformers
import xxhash
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.modules import Dense
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling
from tokenizers import Tokenizer

from colbert_pyserini.encoder.checkpoint.model import ColBERTModel, get_first_position
from colbert_pyserini.encoder.checkpoint.modules import load_modules, read_config
from colbert_pyserini.encoder.checkpoint.settings import CheckpointSettings, Template
from colbert_pyserini.encoder.checkpoint.source import CheckpointSource, parse_name
from colbert_pyserini.encoder.checkpoint.templates import Markers, read_templates
from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.store.manifest import Pooling

_PROBE_TEXT = "the sky"


@dataclass(frozen=True)
class Checkpoint:
    """A loaded checkpoint. Its model is on the CPU, in fp32."""

    model: ColBERTModel
    tokenizer: Tokenizer
    settings: CheckpointSettings


def load_checkpoint(
    name: str, *, trust_remote_code: bool = False, source: CheckpointSource | None = None
) -> Checkpoint:
    """Load a directory or a hub name, which is downloaded if necessary. `source` overrides where it is read from."""
    modules = load_modules(name, trust_remote_code=trust_remote_code, source=source)
    _check_is_colbert(name, modules)
    _check_is_complete(name, modules)
    _check_language(name, modules[0].auto_model.config)
    projections = [module for module in modules if isinstance(module, Dense)]
    model = ColBERTModel(modules[0].auto_model, projections, modules.get_embedding_dimension())
    model.eval().requires_grad_(False)
    tokenizer, query, passage = read_templates(name, modules, _read_markers(name, modules))
    checkpoint = Checkpoint(model, tokenizer, _read_settings(modules, model, tokenizer, query, passage))
    _check_token_ids(name, checkpoint)
    return checkpoint


def _check_is_colbert(name: str, modules: MultiVectorEncoder) -> None:
    # To any other model sentence-transformers adds a random projection, whose vectors would be meaningless.
    saved_types = [module["type"].rpartition(".")[2] for module in read_config(name, "modules.json")]
    if "Pooling" in saved_types:
        raise InputError(f"{name} is not a ColBERT checkpoint: it pools each text into one vector.")
    if saved_types:
        is_trained = any(type_name.endswith("Dense") for type_name in saved_types)
        is_trained |= not any(isinstance(module, Dense) for module in modules)
    else:
        is_trained = _is_stanford(modules)
    if not is_trained:
        raise InputError(f"{name} is not a ColBERT checkpoint: it has no trained projection.")
    type_names = [type(module).__name__ for module in modules]
    has_pooling = type(modules[-1]) is HierarchicalTokenPooling
    if set(type_names[: -1 if has_pooling else None]) - {"Dense", "MultiVectorMask"} != {"Transformer", "Normalize"}:
        raise InputError(
            f"The checkpoint {name} consists of {', '.join(type_names)}. Use one that consists of Transformer, Dense, "
            "MultiVectorMask and Normalize, optionally followed by HierarchicalTokenPooling."
        )
    if has_pooling and modules[-1].applies_to("query"):
        raise InputError(f"The checkpoint {name} pools the vectors of queries. Use one that pools only passages'.")


def _check_is_complete(name: str, modules: MultiVectorEncoder) -> None:
    # transformers substitutes missing files: random weights, or a vocabulary in which every word is unknown.
    backbone = modules[0].auto_model
    if len(modules.tokenizer) < backbone.config.vocab_size / 4:
        raise InputError(f"The checkpoint {name} is missing its tokenizer. Copy or download it again.")
    weights = _get_used_weights(backbone)
    missing_keys = [key for key, tensor in weights.items() if not hasattr(tensor, "_is_hf_initialized")]
    if 0 < len(missing_keys) < len(weights):
        raise InputError(f"The checkpoint {name} is missing the weights {missing_keys[0]}. Copy or download it again.")


def _check_language(name: str, config: transformers.PretrainedConfig) -> None:
    requested, languages = parse_name(name).language, getattr(config, "languages", [])
    if config.model_type != "xmod":
        if requested:
            raise InputError(f"The checkpoint {name} has no adapters for languages. Remove #{requested}.")
    elif config.default_language not in languages:
        raise InputError(
            f"The checkpoint {name} has an adapter for each language, and needs one of them after its name, as in "
            f"{name.removesuffix(f'#{requested}')}#{languages[0]}. It has {', '.join(languages)}."
        )


def _check_token_ids(name: str, checkpoint: Checkpoint) -> None:
    """Check that every token has an embedding, since the kernels do no bounds checks."""
    tokenizer, settings = checkpoint.tokenizer, checkpoint.settings
    special_ids = {token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    used_ids = {
        *set(tokenizer.get_vocab().values()) - special_ids,
        settings.expansion_id or 0,
        settings.unknown_id or 0,
    }
    for template in (settings.query, settings.passage):
        used_ids.update(template.opening, template.closing)
    if (max_id := max(used_ids)) >= checkpoint.model.backbone.get_input_embeddings().num_embeddings:
        raise SetupError(
            f"The checkpoint {name} has no embedding for its token {tokenizer.id_to_token(max_id)}. "
            "Use the tokenizer that was saved with these weights."
        )


def _read_markers(name: str, modules: MultiVectorEncoder) -> Markers | None:
    """Return None for a checkpoint that sentence-transformers saved, whose prompts are all text."""
    config = read_config(name, "config_sentence_transformers.json")
    if "query_prefix" in config or "document_prefix" in config:
        return Markers("PyLate", config.get("query_prefix") or "", config.get("document_prefix") or "")
    if _is_stanford(modules) and not read_config(name, "modules.json"):
        return Markers("colbert-ai", modules.prompts["query"], modules.prompts["document"])
    return None


def _read_settings(
    modules: MultiVectorEncoder, model: ColBERTModel, tokenizer: Tokenizer, query: Template, passage: Template
) -> CheckpointSettings:
    transformer, backbone = modules[0], model.backbone
    expansion = transformer.query_expansion or {}
    expansion_token = expansion.get("token") or modules.tokenizer.mask_token or modules.tokenizer.eos_token
    position_count = getattr(backbone.config, "max_position_embeddings", 0) - get_first_position(backbone)
    position_limit = position_count or transformer.max_seq_length
    query_limit = expansion["length"] if expansion.get("strategy") == "fixed" else transformer.query_length
    fingerprint = _compute_fingerprint(modules, model, tokenizer, (query, passage))
    config = {key: value for key, value in backbone.config.to_dict().items() if not key.startswith("_")}
    return CheckpointSettings(
        fingerprint=fingerprint,
        export_key=_hash_json(fingerprint, config, repr(model.projections), tokenizer.to_str(), query, passage),
        dim=model.dim,
        position_limit=position_limit,
        query=query,
        passage=passage,
        query_limit=query_limit and min(query_limit, position_limit),
        query_length=min(expansion.get("length") or transformer.query_length or position_limit, position_limit),
        passage_length=min(transformer.document_length or transformer.max_seq_length, position_limit),
        expansion_id=tokenizer.get_vocab()[expansion_token] if expansion else None,
        attend_to_expansion=expansion.get("attend", False),
        unknown_id=modules.tokenizer.unk_token_id,
        pooling=_read_pooling(modules[-1]),
    )


def _compute_fingerprint(
    modules: MultiVectorEncoder, model: ColBERTModel, tokenizer: Tokenizer, templates: tuple[Template, Template]
) -> str:
    """Hash the weights, the vocabulary and the markers. Indexes store the result, so it must never change."""
    # Tensors are hashed by content and not by name, which changes between versions of transformers.
    tensors = _get_used_weights(model).values()
    digests = sorted(xxhash.xxh3_128_hexdigest(tensor.contiguous().numpy()) for tensor in tensors)
    markers = [modules.prompts.get(task) or "" for task in ("query", "document")]
    # The templates are hashed only if they produce other tokens than the markers do as text.
    text_ids = modules.tokenizer([marker + _PROBE_TEXT for marker in markers])["input_ids"]
    template_ids = []
    for template in templates:
        probe = tokenizer.encode(template.prompt + _PROBE_TEXT, add_special_tokens=False)
        template_ids.append([*template.opening, *probe.ids, *template.closing])
    parts = [digests, sorted(tokenizer.get_vocab().items()), *map(str.strip, markers), model.dim]
    return _hash_json(*parts, *([] if template_ids == text_ids else template_ids))


def _read_pooling(module: torch.nn.Module) -> Pooling | None:
    if not isinstance(module, HierarchicalTokenPooling) or not module.applies_to("document"):
        return None
    criteria = float(module.pool_factor), module.max_tokens, module.distance_threshold
    if criteria == (1, None, None):
        return None
    return Pooling(*criteria, module.num_protected_tokens, module.normalize_embeddings)


def _get_used_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: tensor for key, tensor in model.named_parameters() if "pooler" not in key.split(".")}


def _is_stanford(modules: MultiVectorEncoder) -> bool:
    return "HF_ColBERT" in (modules[0].auto_model.config.architectures or [])


def _hash_json(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
