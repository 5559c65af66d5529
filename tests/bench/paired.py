"""Two builds of forward at the same work, turn about. A ratio above 1 means that this one is better.

python -m tests.bench.paired OTHER/.venv/bin/forward [--works ...]
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from tests.bench import contenders, report
from tests.bench.stage import set_stage
from tests.bench.steal import undisturbed
from tests.bench.works import WORKS, prepare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contenders", nargs="+", default=["forward", "forward http", "forward tcp"])
    arguments = parser.parse_args()
    prepare()
    builds = [contenders.FORWARD, arguments.other]
    print("| Row | Contender | This | Other | Median of the ratios (least to most) |\n|---|---|---|---|---|")
    with set_stage() as stage:
        for function, name in (turn for key in arguments.works for turn in WORKS[key]):
            if name not in arguments.contenders:
                continue
            figures = defaultdict(lambda: ([], []))
            for number in range(arguments.rounds):
                for index in (number % 2, 1 - number % 2):
                    contenders.FORWARD = builds[index]
                    for row, figure in undisturbed(function, name, stage).items():
                        figures[row][index].append(figure)
            for row, (ours, theirs) in figures.items():
                title, more_is_better = report.ROWS[row]
                ratios = [a / b if more_is_better else b / a for a, b in zip(ours, theirs, strict=True)]
                medians = " | ".join(report.number(statistics.median(each)) for each in (ours, theirs))
                print(f"| {title} | {name} | {medians} | {report.cell(ratios)} |")
                sys.stdout.flush()


main()
