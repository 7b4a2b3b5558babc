"""Turn a file of pairs into lists of four ranked answers, for `make bench`.

    python scripts/make_bench_lists.py qa_pairs.jsonl qa_lists.jsonl

Each prompt keeps its own two answers, and borrows the next row's two, which rank last. So the lengths are those of real
data, but the borrowed answers are to another question: the file is for timing, and not for training.
"""

import argparse
import json
from pathlib import Path
from typing import Any


def to_lists(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a row of four ranked answers for each row that has `prompt`, `chosen` and `rejected`."""
    lists = []
    for row, following in zip(pairs, pairs[1:] + pairs[:1], strict=True):
        completions = [row["chosen"], row["rejected"], following["chosen"], following["rejected"]]
        answers = [{"completion": completion, "rank": rank} for rank, completion in enumerate(completions, start=1)]
        lists.append({"prompt": row["prompt"], "answers": answers})
    return lists


def main() -> None:
    """Read the pairs, and write the lists."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path, help="JSON lines with prompt, chosen and rejected")
    parser.add_argument("lists", type=Path, help="the file to write")
    options = parser.parse_args()
    with options.pairs.open(encoding="utf-8") as file:
        pairs = [json.loads(line) for line in file if line.strip()]
    options.lists.write_text("".join(json.dumps(row) + "\n" for row in to_lists(pairs)), encoding="utf-8")


if __name__ == "__main__":
    main()
