import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from colbert_pyserini.store import ids

docids = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\n"), min_size=1, max_size=6)


@given(st.lists(docids, unique=True, min_size=1, max_size=60), st.lists(docids))
@example(["007", "7", "é#1"], ["07", "70", "é#"])
def test_find_rows_returns_the_row_of_stored_docids_only(stored, others):
    packed = ids.pack_docids(stored)
    rows = ids.find_rows(*ids.pack_docids(stored + others), *packed, ids.build_hash_table(*packed))
    assert rows.tolist() == [stored.index(docid) if docid in stored else ids.ABSENT for docid in stored + others]
    assert ids.unpack_docids(np.arange(len(stored))[::-1].copy(), *packed) == stored[::-1]
