import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.text.fields import get_passage_text


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"id": "1", "contents": " a\nb "}, " a\nb "),
        ({"id": "1", "title": "T", "text": "x", "contents": "c"}, "c"),
        ({"_id": "1", "text": "x", "title": "T", "metadata": {}}, "T x"),
        ({"_id": "1", "title": "", "text": "x"}, "x"),
        ({"_id": "1", "title": None, "text": "x"}, "x"),
        ({"_id": "1", "title": float("nan"), "text": "x"}, "x"),
        ({"_id": "1", "title": 1984, "text": ""}, "1984"),
        ({"pid": "p", "passage": "x", "spans": "(1,2)", "docid": "d"}, "x"),
        ({"Doc ID": "1", "TITLE": "T", "Page Content": "x"}, "T x"),
    ],
)
def test_get_passage_text_recognizes_common_field_names(record, text):
    assert get_passage_text(record) == text


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"id": "1", "abstract": "a", "body": "b"}, "'abstract' and 'body'"),
        ({"id": "1", "title": "T", "words": "w"}, r"\(id, title, words\)"),
        ({"id": "1", "text": ["a", "b"]}, "contains a list"),
    ],
)
def test_get_passage_text_rejects_an_ambiguous_or_invalid_record(record, cause):
    with pytest.raises(InputError, match=cause):
        get_passage_text(record)
