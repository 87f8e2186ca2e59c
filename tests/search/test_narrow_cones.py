"""Scaling all vectors into a narrow cone preserves the exact ranking, so it must preserve each mode's."""

from dataclasses import replace
from typing import override

import numpy as np
import pytest
from checkpoints import make_tiny_checkpoint
from corpora import make_passages

from colbert_pyserini import ColBERTEncoder, ColBERTIndex, ColBERTSearcher, build_index
from colbert_pyserini.search.presets import SEARCHERS

QUERIES = [text for _, text in make_passages(200, seed=7, lengths=(4, 6))]


class NarrowConeEncoder(ColBERTEncoder):
    """Multiplies every 1 - cosine by `cone_scale`. The cone's axis replaces the first dimension."""

    cone_scale = 1

    def _scale_into_cone(self, vectors):
        orthogonal = vectors[:, 1:] * self.cone_scale**0.5 / np.linalg.norm(vectors[:, 1:], axis=1, keepdims=True)
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((self.dim, self.dim)))[0]
        return (np.insert(orthogonal, 0, (1 - self.cone_scale) ** 0.5, axis=1) @ rotation).astype(np.float32)

    @override
    def encode_windows(self, *arguments):
        encoded = super().encode_windows(*arguments)
        return replace(encoded, vectors=self._scale_into_cone(encoded.vectors))

    @override
    def encode_queries(self, texts):
        return list(map(self._scale_into_cone, super().encode_queries(texts)))


@pytest.fixture(scope="module")
def indexes(tmp_path_factory, passages):
    """The uncompressed reference index, and compressed ones by cone scale."""
    checkpoint = make_tiny_checkpoint(tmp_path_factory.mktemp("contextual"), dim=64, spread=0.1)

    def build_scaled_index(cone_scale, **settings):
        encoder, directory = (
            NarrowConeEncoder(checkpoint, precision="fp32", query_length=9),
            tmp_path_factory.mktemp("squeezed"),
        )
        encoder.cone_scale = cone_scale
        build_index(passages, directory, encoder=encoder, **settings)
        return ColBERTIndex(directory, encoder=encoder)

    return build_scaled_index(1, code_bytes=0), {cone_scale: build_scaled_index(cone_scale) for cone_scale in (1, 0.05)}


def compute_overlap(searcher, reference):
    pairs = zip(searcher.stream(QUERIES), reference.stream(QUERIES), strict=True)
    return np.mean(
        [
            len({hit.docid for hit in actual} & {hit.docid for hit in expected}) / len(expected)
            for actual, expected in pairs
        ]
    )


@pytest.mark.parametrize("mode", ["auto", "rerank", "dense", "hybrid"])
def test_every_mode_keeps_its_quality_in_a_narrow_cone(indexes, mode):
    exact, compressed = indexes
    wide, narrow = (compute_overlap(SEARCHERS[mode](index), SEARCHERS[mode](exact)) for index in compressed.values())
    assert wide > 0.8 and narrow > wide - 0.04


def test_fixed_candidate_count_keeps_its_recall_in_a_narrow_cone(indexes):
    wide, narrow = (
        compute_overlap(ColBERTSearcher(index, candidates=30), ColBERTSearcher(index, exhaustive=True))
        for index in indexes[1].values()
    )
    assert 0.5 < wide < 1 and narrow > wide - 0.04
