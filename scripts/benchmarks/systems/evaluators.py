"""Print each run's mean nDCG@10, RR@10, AP and R@1000 as JSON. Arguments: `ranx` or `ir_measures`, qrels, runs."""

import json
import sys


def evaluate_runs(tool: str, qrels_path: str, *run_paths: str) -> list[list[float]]:
    """Return the four means of each run, as `tool` computes them."""
    if tool == "ranx":
        import ranx

        qrels = ranx.Qrels.from_file(qrels_path, kind="trec")
        names = ["ndcg@10", "mrr@10", "map", "recall@1000"]
        return [list(ranx.evaluate(qrels, ranx.Run.from_file(path, kind="trec"), names).values()) for path in run_paths]
    import ir_measures

    measures = list(map(ir_measures.parse_measure, ["nDCG@10", "RR@10", "AP", "R@1000"]))
    evaluator = ir_measures.evaluator(measures, ir_measures.read_trec_qrels(qrels_path))
    means = (evaluator.calc_aggregate(ir_measures.read_trec_run(path)) for path in run_paths)
    return [[values[measure] for measure in measures] for values in means]


if __name__ == "__main__":
    print(json.dumps(evaluate_runs(*sys.argv[1:])))
