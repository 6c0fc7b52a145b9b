"""Tiny jobs under random faults, then a check that nothing was lost, doubled or changed.

python -m benchmarks.crash_drill {embedded,apart} [--jobs 30] [--faults 200] [--seed 0]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.crash_drill import drill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=["embedded", "apart"])
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(bool(drill(given.stack, Path(folder), given.jobs, given.faults, given.seed)))


if __name__ == "__main__":
    main()
