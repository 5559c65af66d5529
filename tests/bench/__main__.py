"""Run the benchmark. The contenders take turns at each work, so that all meet the same noise."""

import argparse
import compileall
import resource
import sys
from collections import defaultdict
from pathlib import Path

import forward
from tests.bench import ceiling, endpoints, report, work
from tests.bench.contenders import HTTP, TCP
from tests.bench.stage import set_stage

WORKS = {
    "download": [(work.download, name) for name in TCP + HTTP] + [(ceiling.download, "ceiling")],
    "upload": [(work.upload, name) for name in TCP],
    "one": [(work.one_connection, name) for name in TCP],
    "many": [(work.many_connections, name) for name in (*TCP, *HTTP, "forward tcp")],
    "new": [(work.new_connections, name) for name in TCP],
    "far": [(work.first_byte_from_afar, name) for name in TCP],
    "stalled": [(work.beside_a_stalled_download, name) for name in TCP],
    "start": [(work.start_up, name) for name in (*TCP, "forward tcp")],
    "burst": [(work.cold_burst, name) for name in TCP],
    "endpoints": [(endpoints.many_endpoints, "forward tcp")],
    "library": [],
    # Last, since the control plane stays swollen afterwards.
    "held": [(work.held_connections, "forward")],
}


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contenders", nargs="+", help="default: all")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # An installed package has its bytecode. This one is editable, and Python may be told to write none.
    compileall.compile_dir(Path(forward.__file__).parent, quiet=1)

    figures, errors = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    with set_stage() as stage:
        for key in arguments.works:
            turns = [turn for turn in WORKS[key] if turn[1] in (arguments.contenders or [turn[1]])]
            for function, name in turns * arguments.rounds:
                try:
                    found = function(name, stage)
                except (work.Wrong, OSError) as error:
                    errors[key][name].append(found := str(error))
                else:
                    for row, figure in found.items():
                        figures[row][name].append(figure)
                print(f"{key}, {name}: {found}", file=sys.stderr, flush=True)
            if key == "library":
                from tests.bench import library

                figures["library"] = library.measure()
    print(report.write_all(figures, errors, arguments.out))
    print(f"The table, JSON and chart are in {arguments.out}.")
    sys.exit(any(name.startswith("forward") for by_name in errors.values() for name in by_name))


main()
