import asyncio
import pickle

import msgspec
import pytest
from llama_index.core import Settings
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import NodeWithScore, TextNode

from colbert_pyserini import ColBERTEncoder, rerank_texts
from colbert_pyserini.errors import InputError
from colbert_pyserini.integrations.llama_index import ColBERTPostprocessor, ColBERTRetriever

QUERY = "green leaf"


def test_retriever_returns_the_excerpts_that_match_where(searcher):
    retriever = ColBERTRetriever(searcher, where={"tenant": "acme"})
    expected = searcher.excerpts(QUERY, searcher.search(QUERY, where={"tenant": "acme"}))
    assert [item.docid for item in expected] == ["manual", "memo"]
    for nodes in (retriever.retrieve(QUERY), asyncio.run(retriever.aretrieve(QUERY))):
        assert [(item.id_, item.score, item.text, item.node.start_char_idx, item.metadata) for item in nodes] == [
            (item.docid, item.score, item.text, item.start, msgspec.to_builtins(item.metadata)) for item in expected
        ]


def test_postprocessor_returns_the_best_nodes(tiny_encoder):
    texts = ["a red apple", "a green leaf", "a green car"]
    nodes = [NodeWithScore(node=TextNode(text=text), score=5.0) for text in texts]
    postprocessor = ColBERTPostprocessor(encoder=tiny_encoder, top_n=2)
    expected = [(texts[int(hit.docid)], hit.score) for hit in rerank_texts(QUERY, texts, 2, encoder=tiny_encoder)]
    assert [(item.text, item.score) for item in postprocessor.postprocess_nodes(nodes, query_str=QUERY)] == expected
    assert {item.score for item in nodes} == {5.0}
    with pytest.raises(InputError, match="needs the query"):
        postprocessor.postprocess_nodes(nodes)


def test_retriever_and_postprocessor_work_in_a_query_engine(searcher, tiny_encoder, monkeypatch):
    monkeypatch.setattr(Settings, "_llm", MockLLM())  # The default would be OpenAI's.
    best = ColBERTPostprocessor(encoder=tiny_encoder, top_n=1)
    engine = RetrieverQueryEngine.from_args(
        ColBERTRetriever(searcher), node_postprocessors=[best], response_mode="no_text"
    )
    assert [item.id_ for item in engine.query("rain on the sea").source_nodes] == ["memo"]


def test_retriever_nodes_with_dates_round_trip_through_json(searcher):
    (result,) = ColBERTRetriever(searcher, similarity_top_k=1).retrieve("rain on the sea")
    assert TextNode.from_json(result.node.to_json()).metadata == result.metadata
    assert result.metadata["due"] == "2024-04-01"


@pytest.mark.parametrize("is_open", [False, True])
def test_postprocessor_keeps_its_encoder_through_serialization(tiny_checkpoint, is_open):
    encoder = ColBERTEncoder(tiny_checkpoint, precision="fp32", query_length=8) if is_open else tiny_checkpoint
    original = ColBERTPostprocessor(encoder=encoder, top_n=1)
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in ("a red apple", "a green leaf")]
    copies = [
        ColBERTPostprocessor.from_dict(original.to_dict()),
        ColBERTPostprocessor.from_json(original.to_json()),
        pickle.loads(pickle.dumps(original)),
    ]
    expected = original.postprocess_nodes(nodes, query_str=QUERY)
    assert original.encoder is encoder
    assert [copy.postprocess_nodes(nodes, query_str=QUERY) for copy in copies] == [expected] * 3


def test_postprocessor_rejects_serialized_trust_remote_code(tiny_checkpoint):
    with pytest.raises(ValueError, match="trust_remote_code"):
        ColBERTPostprocessor.from_dict({"encoder": {"checkpoint": str(tiny_checkpoint), "trust_remote_code": True}})
