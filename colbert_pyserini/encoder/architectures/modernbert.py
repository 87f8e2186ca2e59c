"""ModernBERT: rotary positions, local and global attention, GeGLU, and a norm before each block."""

import torch

from colbert_pyserini.encoder.architectures.network import (
    Attention,
    FeedForward,
    Network,
    Rotary,
    read_linear,
    read_norm,
    read_projection,
)
from colbert_pyserini.encoder.checkpoint.model import ColBERTModel


def read_modernbert(model: ColBERTModel) -> Network | None:
    """Return the model's `Network`, or None for an unsupported activation or rotary embedding."""
    backbone, config = model.backbone, model.backbone.config
    layer_types = set(config.layer_types)
    # Some other types of rotary embedding depend on the sequence length.
    rope_types = {config.rope_parameters[layer_type]["rope_type"] for layer_type in layer_types}
    if config.hidden_activation != "gelu" or rope_types != {"default"}:
        return None
    rotaries = {layer_type: _read_rotary(backbone, layer_type) for layer_type in layer_types}
    blocks: list[Attention | FeedForward] = []
    for layer, layer_type in zip(backbone.layers, config.layer_types, strict=True):
        is_first = not blocks  # The first layer has no norm, and uses the embeddings'.
        input_norm = read_norm(backbone.embeddings.norm if is_first else layer.attn_norm, replaces_residual=is_first)
        query, key, value = read_linear(layer.attn.Wqkv).split(3)
        radius = config.local_attention // 2 if layer_type == "sliding_attention" else None
        output = read_linear(layer.attn.Wo)
        blocks.append(Attention(input_norm, query, key, value, output, rotaries[layer_type], radius))
        mlp_norm = read_norm(layer.mlp_norm, replaces_residual=False)
        up, gate = read_linear(layer.mlp.Wi).split(2)
        blocks.append(FeedForward(mlp_norm, up, gate, read_linear(layer.mlp.Wo)))
    return Network(
        word_embeddings=backbone.embeddings.tok_embeddings.weight.numpy(),
        position_embeddings=None,
        head_count=config.num_attention_heads,
        blocks=blocks,
        final_norm=read_norm(backbone.final_norm, replaces_residual=True),
        projection=read_projection(model, config.hidden_size),
    )


def _read_rotary(backbone: torch.nn.Module, layer_type: str) -> Rotary:
    positions = torch.arange(backbone.config.max_position_embeddings)[None]
    tables = backbone.rotary_emb(torch.zeros(1), positions, layer_type)
    return Rotary(*(table[0].chunk(2, dim=-1)[0].numpy() for table in tables))  # The two halves are equal.
