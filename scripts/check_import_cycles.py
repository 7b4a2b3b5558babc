"""Fail if files import each other in a circle. Imports inside functions and under TYPE_CHECKING count too.

import-linter orders the packages, and this orders the files within each. `make lint` runs both.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp


def find_cycle() -> list[str]:
    """Return modules of which each imports the next and the last is the first again, or none."""
    graph = grimp.build_graph("runner", "runner_kernels", cache_dir=None)
    importers = {module: graph.find_modules_that_directly_import(module) for module in sorted(graph.modules)}
    try:
        TopologicalSorter(importers).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def main() -> int:
    """Print the first cycle, if there is one, and return the exit status."""
    cycle = find_cycle()
    if cycle:
        print("These files import each other in a circle:\n  " + "\n  -> ".join(cycle))
        return 1
    print("No files import each other in a circle.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
