"""The main job from end to end, with the real checkpoint, on a slice of the TREC DL 2019 pool."""

import numpy as np

from colbert_pyserini import index_info
from colbert_pyserini.trec.runs import read_run


def test_rerank_scores_match_colbert_ai_within_codec_error(data_directory, cli, tmp_path):
    pool, exact = (
        data_directory / "collections/trec-dl19",
        read_run(data_directory / "reference/dl19-rerank-top100.trec"),
    )
    qids, first, output, index = exact.qids[:5], tmp_path / "first.trec", tmp_path / "run.trec", tmp_path / "index"
    lines = (pool / "runs/bm25.trec").read_text().splitlines(keepends=True)
    first.write_text("".join(line for line in lines if line.split()[0] in qids))
    cli("index", "--input", pool / "corpus.jsonl", "--index", index, "--only-run", first, "--long-passages", "cut")
    flags = ["--topics", pool / "queries.jsonl", "--query-length", 32]
    cli("rerank", "--index", index, "--run", first, "--output", output, *flags)

    assert index_info(index).bytes_per_vector == 20
    actual_run = read_run(output)
    errors = []
    for qid in qids:
        expected, actual = (dict(zip(*run.get_ranking(qid), strict=True)) for run in (exact, actual_run))
        assert expected.keys() == actual.keys()
        errors.append([actual[docid] - score for docid, score in expected.items()])
    assert np.mean(np.std(errors, axis=1)) < 0.35 and abs(np.mean(errors)) < 0.35
