"""Run the benchmarks, and generate the manual's tables from their results."""

import argparse
import os
import sys
import typing
from pathlib import Path

from colbert_pyserini import ColBERTError
from scripts.benchmarks.registry import SUITES, find_benchmarks
from scripts.benchmarks.results import RESULTS_PATH, read_records, save_records, update_manual
from scripts.benchmarks.runner import run_benchmarks
from scripts.benchmarks.workload import CACHE_DIRECTORY, Workload


def create_parser() -> argparse.ArgumentParser:
    """Return the parser for the four commands."""
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="Print each benchmark and its options.")
    tables = commands.add_parser("tables", help="Regenerate the manual's tables from docs/benchmarks.json.")
    tables.add_argument("results", nargs="*", type=Path, help="Results files to merge into it first.")
    pack = commands.add_parser("pack", help="Write an archive for a GPU machine that has no network and no Java.")
    pack.add_argument("--output", type=Path, default=Path("gpu-check.tar.gz"))
    pack.add_argument("--passages", type=Path, help="A collection to search. By default 200,000 of Debian's texts.")
    run = commands.add_parser("run", allow_abbrev=False, help="Run benchmarks. The exit status is 1 if any fails.")
    run.add_argument("names", nargs="*", help="Benchmarks or suites, followed by the options that `list` shows.")
    run.add_argument("--smoke", action="store_true", help="Use tiny sizes and a tiny model. Figures are meaningless.")
    run.add_argument("--encoder", help="A checkpoint to use in place of the default.")
    run.add_argument("--output", type=Path, help="The results file. By default a standard run updates the manual.")
    for command in (pack, run):
        command.add_argument("--data", type=Path, default=os.environ.get("COLBERT_PYSERINI_DATA"), help="Collections.")
        command.add_argument("--work", type=Path, default=CACHE_DIRECTORY, help="Where indexes are cached.")
    return parser


def print_benchmarks() -> None:
    """Print each benchmark's suite, name, summary and options."""
    print("`run` with no names runs those marked *.")
    for benchmark in find_benchmarks(SUITES):
        print(f"{benchmark.suite:12}{benchmark.name + '*' * benchmark.is_default:17}{benchmark.summary}")
        if options := [f"--{item.name.replace('_', '-')}={item.default}" for item in benchmark.parameters]:
            print(" " * 30, *options)


def run_command(arguments: argparse.Namespace, option_arguments: list[str]) -> None:
    """Run the benchmarks that `arguments` select. `option_arguments` set their keyword parameters."""
    benchmarks = [item for item in find_benchmarks(arguments.names or SUITES) if arguments.names or item.is_default]
    parser = argparse.ArgumentParser(prog="run", argument_default=argparse.SUPPRESS, conflict_handler="resolve")
    for parameter in (parameter for benchmark in benchmarks for parameter in benchmark.parameters):
        value_type, *_ = typing.get_args(parameter.annotation) or [parameter.annotation]  # For `int | None`, int.
        flag = f"--{parameter.name.replace('_', '-')}"
        if value_type is bool:
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(flag, type=value_type)
    options = vars(parser.parse_args(option_arguments))
    is_standard = not (arguments.smoke or arguments.encoder or options)
    output = arguments.output or (RESULTS_PATH if is_standard else arguments.work / "results.json")
    workload = Workload(arguments.data, arguments.work.resolve(), output.resolve(), arguments.smoke, arguments.encoder)
    failed_names = run_benchmarks(benchmarks, workload, options)
    if workload.results_path == RESULTS_PATH:
        update_manual()
    print(f"The results are in {output}.", file=sys.stderr)
    if failed_names:
        sys.exit(f"These benchmarks failed: {', '.join(failed_names)}.")


def main() -> None:
    """Parse the command line and run the command."""
    parser = create_parser()
    arguments, option_arguments = parser.parse_known_args()
    if arguments.command == "run":
        run_command(arguments, option_arguments)
    elif option_arguments:
        parser.error(f"unrecognized arguments: {' '.join(option_arguments)}")
    elif arguments.command == "list":
        print_benchmarks()
    elif arguments.command == "tables":
        for path in arguments.results:
            save_records(RESULTS_PATH, read_records(path))
        update_manual()
    else:
        from scripts.benchmarks.archive import write_archive

        write_archive(Workload(arguments.data, arguments.work.resolve()), arguments.passages, arguments.output)


if __name__ == "__main__":
    try:
        main()
    except (ColBERTError, LookupError, OSError) as error:
        sys.exit(str(error))
