"""Runs torchrun, and tells the launcher which worker failed first, and how."""

import json
import os

FAILURE_PIPE = "ESPALIER_FAILURE_PIPE"  # the file descriptor that takes [pid, exit status]


def main() -> None:
    """Run torchrun with this process's arguments, and write its first failure to the launcher's pipe."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    pipe = os.environ.pop(FAILURE_PIPE, None)
    try:
        torchrun.main()
    except ChildFailedError as error:
        if pipe:
            _, failure = error.get_first_failure()
            os.write(int(pipe), json.dumps([failure.pid, failure.exitcode]).encode())
        raise


if __name__ == "__main__":
    main()
