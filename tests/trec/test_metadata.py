import datetime
import json
import os
import threading
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from colbert_pyserini.records import Passage
from colbert_pyserini.trec.collection import read_collection

METADATA = [
    {"year": 2024, "price": 9.5, "open": True, "zip": "02134", "tags": ["vpn", "a, b"], "day": "2024-03-01"},
    {"year": -7, "price": 10.0, "open": False, "zip": "94107", "tags": [], "day": "2023-01-31"},
]
RECORDS = [{"id": f"d{number}", "title": "T", "text": "x", **fields} for number, fields in enumerate(METADATA)]


def read_metadata(source, **options):
    return [passage.metadata for passage in read_collection(source, **options)]


@pytest.mark.parametrize("name", ["c.jsonl", "c.csv", "c.tsv", "c.parquet"])
def test_read_collection_returns_the_same_metadata_from_every_format(tmp_path, name):
    frame, path = pd.DataFrame(RECORDS), tmp_path / name
    if name == "c.jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif name == "c.parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, sep="," if name == "c.csv" else "\t")
    assert json.dumps(read_metadata(path)) == json.dumps(read_metadata(RECORDS)) == json.dumps(METADATA)
    assert read_metadata(read_collection(path)) == METADATA


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["2024", " 7 ", "", "NA"], [2024, 7, None, None]),
        (["9.50", "10", "1e-05"], [9.5, 10, 1e-5]),
        (["TRUE", "false"], [True, False]),
        *((cells, cells) for cells in (["7", "007"], ["NA", "DE"], ["1", "true"], ["+4930", "1"], ["1e5"], ["9" * 19])),
        (["['vpn' 'it']", "['hr']", "[]"], [["vpn", "it"], ["hr"], []]),
        (["[ 1  20]", "[0.5 1. ]", "[1e-05]"], [[1, 20], [0.5, 1.0], [1e-5]]),
        (["['a b' 'c']", "hr", "[1]", "['a' ... 'z']"], [["a b", "c"], "hr", "[1]", "['a' ... 'z']"]),
        (["2024/04/01", "NA"], ["2024/04/01", None]),
        (["[draft]", "['a'"], ["[draft]", "['a'"]),
    ],
)
def test_read_collection_infers_one_type_per_column(tmp_path, cells, values):
    (tmp_path / "c.csv").write_text("id,text,x\n" + "".join(f"{i},t,{cell}\n" for i, cell in enumerate(cells)))
    actual = [(fields or {}).get("x") for fields in read_metadata(tmp_path / "c.csv")]
    assert repr(actual) == repr(values)


def test_read_collection_infers_types_from_all_rows_of_a_pipe(tmp_path):
    content = "id,text,zip,year\n" + "1,t,94107,2024\n" * 500 + "2,t,02134,2025\n"
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[content], daemon=True).start()
    assert read_metadata(tmp_path / "pipe") == [{"zip": "94107", "year": 2024}] * 500 + [{"zip": "02134", "year": 2025}]


def test_read_collection_treats_unselected_named_fields_as_metadata(tmp_path):
    assert read_metadata([{"id": 1, "title": "T", "text": "x"}], text_fields=["text"]) == [{"title": "T"}]
    (tmp_path / "c.tsv").write_text("D1\turl\th\tr\n")
    assert read_metadata(tmp_path / "c.tsv", text_fields=["3", "4"]) == [None]


def test_read_collection_converts_metadata_values_and_drops_unsupported_ones():
    noon, cycle = datetime.datetime(2024, 3, 1, 12), {}
    cycle["self"] = cycle
    values = {
        "numpy": np.array([1, 2]),
        "times": (pd.Timestamp(noon), np.datetime64(noon, "ns"), noon.date(), pd.NaT),
        "price": Decimal("9.5"),
        "set": {"b", "a"},
        "metadata": {"url": "u", "authors": [{"name": "n"}], "none": None},
        7: "half \ud83d",
        **{"empty": {}, "nan": float("nan"), "na": pd.NA, "bytes": b"x", "object": object(), "loop": cycle},
        **{"vector": {"cat": 12}, "text_embedding": [0.1, 0.2]},
    }
    expected = {
        "numpy": [1, 2],
        "times": [noon, noon, noon.date()],
        "price": 9.5,
        "set": ["a", "b"],
        "metadata": {"url": "u", "authors": [{"name": "n"}]},
        "7": "half ?",
    }
    actual = read_metadata([{"id": 1, "text": "x", **values}, Passage("2", "x", metadata=values), ("3", "x")])
    assert repr(actual) == repr([expected, expected, None])


@pytest.mark.parametrize("cells", [["9.5", "1,200.25"], ["9,5", "3"], ["$9", "$3"], ["9.5", "#DIV/0!"]])
def test_read_collection_warns_of_numbers_read_as_text(tmp_path, caplog, cells):
    (tmp_path / "c.csv").write_text("id;text;price\n" + "".join(f"1;t;{cell}\n" for cell in cells))
    assert read_metadata(tmp_path / "c.csv") == [{"price": cell} for cell in cells]
    assert "the column 'price' is read as text" in caplog.text


@pytest.mark.parametrize("cells", [["true", "tbd"], ["tbd", "false"], ["1", "true"]])
def test_read_collection_warns_of_booleans_read_as_text(tmp_path, caplog, cells):
    (tmp_path / "c.csv").write_text("id,text,private\n" + "".join(f"1,t,{cell}\n" for cell in cells))
    assert read_metadata(tmp_path / "c.csv") == [{"private": cell} for cell in cells]
    assert "the column 'private' is read as text" in caplog.text
