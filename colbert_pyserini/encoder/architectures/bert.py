"""The BERT family: learned positions, and a norm after each block."""

from colbert_pyserini.encoder.architectures.network import (
    Attention,
    FeedForward,
    Network,
    read_linear,
    read_norm,
    read_projection,
)
from colbert_pyserini.encoder.checkpoint.model import ColBERTModel, get_first_position

_BERT = (
    "encoder.layer",
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = (
    "transformer.layer",
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
# The list of layers, then a layer's modules in the order in which they run.
MODULE_NAMES = dict.fromkeys(("bert", "camembert", "roberta", "xlm-roberta"), _BERT) | {"distilbert": _DISTILBERT}


def read_bert(model: ColBERTModel) -> Network | None:
    """Return the model's `Network`, or None if its activation is not GELU."""
    backbone, config = model.backbone, model.backbone.config
    if (getattr(config, "hidden_act", None) or getattr(config, "activation", None)) != "gelu":
        return None
    embeddings = backbone.embeddings
    positions = embeddings.position_embeddings.weight[get_first_position(backbone) :]
    if hasattr(embeddings, "token_type_embeddings"):
        positions = positions + embeddings.token_type_embeddings.weight[0]

    layers, *names = MODULE_NAMES[config.model_type]
    blocks: list[Attention | FeedForward] = []
    input_norm = read_norm(embeddings.LayerNorm, replaces_residual=True)
    for layer in backbone.get_submodule(layers):
        query, key, value, output, attention_norm, up, down, output_norm = map(layer.get_submodule, names)
        blocks.append(
            Attention(input_norm, read_linear(query), read_linear(key), read_linear(value), read_linear(output))
        )
        blocks.append(
            FeedForward(read_norm(attention_norm, replaces_residual=True), read_linear(up), None, read_linear(down))
        )
        input_norm = read_norm(output_norm, replaces_residual=True)
    return Network(
        word_embeddings=embeddings.word_embeddings.weight.numpy(),
        position_embeddings=positions.numpy(),
        head_count=config.num_attention_heads,
        blocks=blocks,
        final_norm=input_norm,
        projection=read_projection(model, config.hidden_size),
    )
