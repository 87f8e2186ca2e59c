import lifecycle
import pytest
from lifecycle import INITIAL, LARGE_BATCH

from colbert_pyserini import ColBERTEncoder, add_passages, build_index, delete_passages, index_info
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.indexing import plan


@pytest.fixture
def interrupted_index(tmp_path, tiny_checkpoint, small_index, encoded_texts):
    """A build of the same passages as `small_index`, stopped after its codec and some compressed chunks."""
    encoded_texts.interrupt_after = 45
    with pytest.raises(KeyboardInterrupt):
        build_index(INITIAL, tmp_path / "stopped", encoder=tiny_checkpoint, device="cpu", precision="fp32")
    return tmp_path / "stopped"


def test_resumed_build_encodes_every_passage_once_and_stores_the_same_bytes(
    interrupted_index, small_index, tiny_encoder, encoded_texts
):
    with pytest.raises(InvalidIndexError, match="Run the same command again"):
        index_info(interrupted_index)
    build_index(INITIAL, interrupted_index, encoder=tiny_encoder)
    assert sorted(encoded_texts) == sorted(text for _, text in INITIAL)
    assert lifecycle.read_segment_checksums(interrupted_index) == lifecycle.read_segment_checksums(small_index)
    assert lifecycle.list_orphan_files(interrupted_index) == []


def test_resumed_build_keeps_its_original_precision(interrupted_index, small_index, tiny_checkpoint, fast_int8):
    assert ColBERTEncoder(tiny_checkpoint, device="cpu").precision == "int8"
    assert build_index(INITIAL, interrupted_index, encoder=tiny_checkpoint, device="cpu").precision == "fp32"
    assert lifecycle.read_segment_checksums(interrupted_index) == lifecycle.read_segment_checksums(small_index)


@pytest.mark.parametrize(
    ("passages", "settings", "message"),
    [
        ([*INITIAL[:-1], ("d69", "another text")], {}, "other passages"),
        (INITIAL[::-1], {}, "other passages"),
        (INITIAL, {"code_bytes": 8}, "other settings"),
        (INITIAL, {"passage_length": 20}, "other settings"),
        (INITIAL, {"long_passages": "cut"}, "other settings"),
        (INITIAL, {"precision": "int8"}, "other settings"),
    ],
)
def test_resume_rejects_other_input_or_settings_and_keeps_the_results(
    interrupted_index, tiny_checkpoint, passages, settings, message
):
    markers = set(interrupted_index.rglob("*.done"))
    with pytest.raises(InputError, match=message):
        build_index(passages, interrupted_index, encoder=tiny_checkpoint, device="cpu", **settings)
    assert markers and set(interrupted_index.rglob("*.done")) == markers


def test_overwrite_discards_an_unfinished_build(interrupted_index, tiny_encoder):
    assert build_index(LARGE_BATCH, interrupted_index, encoder=tiny_encoder, overwrite=True).passages == len(
        LARGE_BATCH
    )
    assert lifecycle.list_orphan_files(interrupted_index) == []


@pytest.mark.parametrize("pattern", ["*/vectors.bin", "*/codes.bin", "*/codewords.bin", "*.done", "plan.json"])
def test_resume_recomputes_corrupt_results(interrupted_index, small_index, tiny_encoder, pattern):
    file = min((interrupted_index / "unfinished-build").glob(pattern))
    file.write_bytes(file.read_bytes()[::-1])
    build_index(INITIAL, interrupted_index, encoder=tiny_encoder)
    assert lifecycle.read_segment_checksums(interrupted_index) == lifecycle.read_segment_checksums(small_index)


def test_resume_ignores_results_of_other_chunk_boundaries(interrupted_index, tiny_encoder, monkeypatch):
    monkeypatch.setattr(plan, "SAMPLE_CHARACTERS", 2_600)
    build_index(INITIAL, interrupted_index, encoder=tiny_encoder)
    assert index_info(interrupted_index).passages == len(INITIAL)
    assert lifecycle.read_state(interrupted_index, tiny_encoder)[1] == dict(INITIAL)


def test_resume_discards_codes_whose_codec_is_missing(interrupted_index, tiny_encoder, monkeypatch, tmp_path):
    """Another machine would train a slightly different one."""
    monkeypatch.setattr("colbert_pyserini.store.training._CODEWORD_ROUNDS", 1)
    (interrupted_index / "unfinished-build" / "codec.done").unlink()
    build_index(INITIAL, interrupted_index, encoder=tiny_encoder)
    build_index(INITIAL, tmp_path / "other", encoder=tiny_encoder)
    assert lifecycle.read_segment_checksums(interrupted_index) == lifecycle.read_segment_checksums(tmp_path / "other")


def test_addition_resumes_after_a_deletion(small_index, tiny_encoder, encoded_texts):
    encoded_texts.interrupt_after = 30
    with pytest.raises(KeyboardInterrupt):
        add_passages(small_index, LARGE_BATCH, encoder=tiny_encoder)
    delete_passages(small_index, ["d50"])
    add_passages(small_index, LARGE_BATCH, encoder=tiny_encoder)
    assert len(encoded_texts) == len(LARGE_BATCH)
    assert lifecycle.read_state(small_index, tiny_encoder)[1] == {
        docid: text for docid, text in INITIAL + LARGE_BATCH if docid != "d50"
    }


def test_repeated_command_does_nothing(small_index, tiny_encoder, encoded_texts):
    for name in ("build", "add", "delete"):
        info = lifecycle.CHANGES[name](small_index, tiny_encoder)
        assert lifecycle.CHANGES[name](small_index, tiny_encoder) == info
    assert len(encoded_texts) == len(LARGE_BATCH)
