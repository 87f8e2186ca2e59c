import pytest
from lifecycle import small_chunks, small_index  # noqa: F401

from colbert_pyserini import ColBERTEncoder


class RecordedTexts(list):
    interrupt_after = float("inf")


@pytest.fixture
def encoded_texts(monkeypatch):
    """The passages that any encoder has encoded. Once there are `interrupt_after`, it raises KeyboardInterrupt once."""
    texts, original = RecordedTexts(), ColBERTEncoder.encode_windows

    def encode_windows(self, batch, *arguments):
        if len(texts) >= texts.interrupt_after:
            texts.interrupt_after = float("inf")
            raise KeyboardInterrupt
        texts.extend(batch)
        return original(self, batch, *arguments)

    monkeypatch.setattr(ColBERTEncoder, "encode_windows", encode_windows)
    return texts
