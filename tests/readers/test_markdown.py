import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.readers.markdown import MAX_FRONT_MATTER_CHARACTERS, split_front_matter


@pytest.mark.parametrize(
    "block",
    [
        "---\ndraft: true\n---",
        "\n--- \n# A comment\ndraft: true\n...",
        "---yaml\ndraft: true\n---",
        "--- # A comment\ndraft: true\n---",
        "---\u00a0\ndraft: true\n---\u00a0",
        "+++\ndraft = true\n+++",
        '{"draft": true}',
        '{\n  "draft": true\n}',
    ],
)
def test_split_front_matter_reads_yaml_toml_and_json(block):
    assert split_front_matter(f"{block}\n\n    code\n\n---\nText") == ({"draft": True}, "    code\n\n---\nText")


def test_split_front_matter_ends_an_empty_block_at_its_second_line():
    body = "Warning: switch the power off.\n\n---\n\nOpen the lid."
    assert split_front_matter(f"---\n---\n{body}") == ({}, body)


def test_split_front_matter_ignores_a_leading_ellipsis():
    text = "...\nNote: to be continued"
    assert split_front_matter(text) == ({}, text)


def test_split_front_matter_parses_yaml_1_2_scalars():
    fields, _ = split_front_matter("---\nall: [NO, yes, 12:30, http://a/b, 089, 0o17, 0x1F, 1e3, ~, False, =]\n---\n")
    assert fields == {"all": ["NO", "yes", "12:30", "http://a/b", "089", 15, 31, 1000.0, None, False, "="]}


def test_split_front_matter_retains_leading_zeros_and_the_source_of_numbers():
    fields, _ = split_front_matter("---\ntenant: 007\nall: [-01, 00.5, 2024_01, 0, 0.5]\nversion: 1.10\n---\n")
    assert fields == {"tenant": "007", "all": ["-01", "00.5", "2024_01", 0, 0.5], "version": 1.1}
    assert str(fields["version"]) == "1.10"


@pytest.mark.parametrize(
    "text",
    [
        "+++\nprivate = yes\n+++\nText",
        "+++\nprivate = true\nText",
        '{"private": yes}\nText',
        "---\nprivate: true\nprivate: false\n---\nText",
        "---\nprivate: " + "[" * 19_900 + "\n---\nText",
        '{\n  "private": yes\n}\nText',
        "---\nnot a field\nprivate: true\n---\nText",
        "---\n# A comment\n\nprivate: true\ntitle: a: b\n---\nText",
        "---\n\n\nprivate: true\nText",
        "---\n  private: true\n  title: a: b\n---\nText",
        "---\nprivate: " + "[" * 5_000 + "]" * 5_000 + "\n---\nText",
        "---\nprivate: " + "x" * MAX_FRONT_MATTER_CHARACTERS + "\n---\nText",
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_split_front_matter_rejects_invalid_fields(text):
    with pytest.raises(InputError, match="invalid front matter"):
        split_front_matter(text)
