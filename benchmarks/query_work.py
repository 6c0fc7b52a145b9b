"""The work that SQLite does for polling, listing and claiming, with few and many jobs stored.

    python -m benchmarks.query_work [--jobs 100000]

It counts the instructions of SQLite's virtual machine, which no other load on the box can change.
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.query_work import count_instructions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    sizes = (1000, parser.parse_args().jobs)
    with tempfile.TemporaryDirectory() as folder:
        few, many = (count_instructions(Path(folder) / f"{n}", n, metrics=50) for n in sizes)
    for name in few:
        print(f"| {name} | {few[name]:,} | {many[name]:,} | {many[name] / few[name]:.2f} |")


if __name__ == "__main__":
    main()
