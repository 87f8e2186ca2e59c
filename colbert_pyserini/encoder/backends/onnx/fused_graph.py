"""Write a `Network` as an ONNX graph of fused operators, directly from its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from colbert_pyserini.encoder.architectures.network import Attention, FeedForward, Linear, Network, Norm
from colbert_pyserini.utils.files import replace_atomically

_CONTRIB_DOMAIN = "com.microsoft"
_ZERO, _ONE = np.array([0]), np.array([1])


def write_fused_graph(network: Network, path: Path) -> None:
    """Write a graph that maps `ids` [batch, tokens] and the key count `attended` [1] to unit vectors."""
    weights_path = path.with_suffix(".weights")
    with replace_atomically(weights_path) as temp_path, temp_path.open("wb") as weights:
        graph = _GraphWriter(weights, weights_path.name)
        vectors = _add_network(graph, network)
    inputs = [
        helper.make_tensor_value_info("ids", TensorProto.INT32, ["batch", "tokens"]),
        helper.make_tensor_value_info("attended", TensorProto.INT64, [1]),
    ]
    outputs = [helper.make_tensor_value_info(vectors, TensorProto.FLOAT, None)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "colbert", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
        ir_version=10,
    )
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(model.SerializeToString())


class _GraphWriter:
    """Collects nodes. Large constants go to a separate file, which ONNX Runtime maps into memory."""

    def __init__(self, weights: BinaryIO, weights_name: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._weights = weights
        self._weights_name = weights_name

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node and return the name of its output."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_constant(self, array: NDArray[Any]) -> str:
        """Add an initializer and return its name."""
        tensor = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        if array.ndim > 1:
            offset = self._weights.seek(-self._weights.tell() % 4096, 1)
            length = self._weights.write(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, self._weights_name, offset, length)
            tensor.ClearField("raw_data")
        self.constants.append(tensor)
        return tensor.name

    def add_linear(self, x: str, layer: Linear) -> str:
        """Apply `layer` to `x`."""
        product = self.add("MatMul", x, layer.weight)
        return self.add("Add", product, layer.bias) if layer.bias.any() else product

    def add_norm(self, x: str, norm: Norm) -> str:
        """Apply `norm` to `x`."""
        return self.add("LayerNormalization", x, norm.gain, norm.shift, epsilon=norm.epsilon)


def _add_network(graph: _GraphWriter, network: Network) -> str:
    tokens = graph.add("Shape", "ids", start=1)
    attentions = [block for block in network.blocks if isinstance(block, Attention)]
    radii = {block.radius for block in attentions if block.radius is not None}
    bands = {radius: _add_band(graph, tokens, radius) for radius in radii}
    rotaries = dict.fromkeys(block.rotary for block in attentions if block.rotary is not None)
    tables = {rotary: (graph.add_constant(rotary.cosines), graph.add_constant(rotary.sines)) for rotary in rotaries}

    def add_attention(x: str, block: Attention) -> str:
        # Nothing attends to a query's expansion, so it needs no keys or values, and there is no mask.
        key_inputs = graph.add("Slice", x, _ZERO, "attended", _ONE)
        queries, keys = graph.add_linear(x, block.query), graph.add_linear(key_inputs, block.key)
        if block.rotary is not None:
            queries, keys = (
                graph.add(
                    "RotaryEmbedding",
                    y,
                    _ZERO,
                    *tables[block.rotary],
                    num_heads=network.head_count,
                    domain=_CONTRIB_DOMAIN,
                )
                for y in (queries, keys)
            )
        values = graph.add_linear(key_inputs, block.value)
        if block.radius is None:
            context = graph.add(
                "MultiHeadAttention", queries, keys, values, num_heads=network.head_count, domain=_CONTRIB_DOMAIN
            )
        else:
            context = _add_local_attention(graph, network, bands[block.radius], queries, keys, values)
        return graph.add_linear(context, block.output)

    def add_feed_forward(x: str, block: FeedForward) -> str:
        inner = graph.add("Gelu", graph.add_linear(x, block.up))
        if block.gate is not None:
            inner = graph.add("Mul", inner, graph.add_linear(x, block.gate))
        return graph.add_linear(inner, block.down)

    residual = graph.add("Gather", network.word_embeddings, "ids")
    if network.position_embeddings is not None:
        residual = graph.add("Add", residual, graph.add("Slice", network.position_embeddings, _ZERO, tokens))
    for block in network.blocks:
        x = graph.add_norm(residual, block.norm)
        update = add_attention(x, block) if isinstance(block, Attention) else add_feed_forward(x, block)
        residual = graph.add("Add", update, x if block.norm.replaces_residual else residual)
    projected = graph.add_linear(graph.add_norm(residual, network.final_norm), network.projection)
    return graph.add("LpNormalization", projected, axis=-1)


@dataclass(frozen=True)
class _AttentionBand:
    """Local attention over groups of adjacent queries, each with only the keys in range, so that the cost is linear."""

    tokens: str
    queries: str
    """Positions [groups, queries]."""
    keys: str
    """Positions [groups, keys]."""
    bias: str
    """[batch * groups, 1, queries, keys]"""
    has_keys: str
    """[batch * groups, queries, 1]. A query with no key in range yields zeros, as in torch."""


def _add_band(graph: _GraphWriter, tokens: str, radius: int) -> _AttentionBand:
    add, max_distance = graph.add, np.array([radius])

    def add_range(stop: str, step: str | NDArray[Any] = _ONE) -> str:
        return add("Range", np.array(0), add("Squeeze", stop), add("Squeeze", step))

    group_size = add("Min", tokens, np.array([max(radius, 1)]))
    keys_per_group = add("Min", "attended", add("Add", group_size, 2 * max_distance))
    starts = add("Unsqueeze", add_range(tokens, group_size), _ONE)
    queries = add("Min", add("Add", starts, add_range(group_size)), add("Sub", tokens, _ONE))
    first_keys = add("Min", add("Max", add("Sub", starts, max_distance), _ZERO), add("Sub", "attended", keys_per_group))
    keys = add("Add", first_keys, add_range(keys_per_group))
    distances = add("Abs", add("Sub", add("Unsqueeze", queries, 2 * _ONE), add("Unsqueeze", keys, _ONE)))
    visible = add("Cast", add("LessOrEqual", distances, max_distance), to=TensorProto.FLOAT)
    visible = add("Tile", visible, add("Concat", add("Shape", "ids", end=1), _ONE, _ONE, axis=0))
    bias = add("Mul", add("Sub", visible, np.ones(1, np.float32)), np.full(1, 1e30, np.float32))
    return _AttentionBand(tokens, queries, keys, add("Unsqueeze", bias, _ONE), add("ReduceMax", visible, 2 * _ONE))


def _add_local_attention(graph: _GraphWriter, network: Network, band: _AttentionBand, *inputs: str) -> str:
    def gather_groups(x: str, positions: str) -> str:
        shape = graph.add("Concat", -_ONE, graph.add("Shape", positions, start=1), network.width * _ONE, axis=0)
        return graph.add("Reshape", graph.add("Gather", x, positions, axis=1), shape)

    groups = map(gather_groups, inputs, (band.queries, band.keys, band.keys))
    context = graph.add(
        "MultiHeadAttention", *groups, "", "", band.bias, num_heads=network.head_count, domain=_CONTRIB_DOMAIN
    )
    shape = graph.add("Concat", graph.add("Shape", "ids", end=1), -_ONE, network.width * _ONE, axis=0)
    joined = graph.add("Reshape", graph.add("Mul", context, band.has_keys), shape)
    return graph.add("Slice", joined, _ZERO, band.tokens, _ONE)
