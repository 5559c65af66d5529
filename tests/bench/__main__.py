"""Run the benchmark. The contenders take turns at each work, so that all meet the same noise."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

from tests.bench import report, work
from tests.bench.stage import set_stage
from tests.bench.steal import undisturbed
from tests.bench.works import WORKS, prepare


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contenders", nargs="+", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    prepare()

    figures, errors = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    with set_stage() as stage:
        for key in arguments.works:
            turns = [turn for turn in WORKS[key] if turn[1] in (arguments.contenders or [turn[1]])]
            for function, name in turns * arguments.rounds:
                try:
                    found = undisturbed(function, name, stage)
                except (work.Wrong, OSError) as error:
                    errors[key][name].append(found := str(error))
                else:
                    for row, figure in found.items():
                        figures[row][name].append(figure)
                print(f"{key}, {name}: {found}", file=sys.stderr, flush=True)
            if key == "library":
                from tests.bench import library

                figures["library"] = undisturbed(library.measure)
    print(report.write_all(figures, errors, arguments.out))
    print(f"The table, JSON and chart are in {arguments.out}.")
    sys.exit(any(name.startswith("forward") for by_name in errors.values() for name in by_name))


main()
