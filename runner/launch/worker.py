"""One training process. It reads the resolved config from the run folder, and never starts Hydra."""

import logging
import os
import sys
from pathlib import Path

from runner.launch.failures import readable, report_failure
from runner.runs.console import logging_to, quiet_libraries
from runner.runs.folder import RunFolder
from runner.runs.stopping import stop

log = logging.getLogger("runner.launch.worker")


def work(folder: RunFolder, rank: int = 0) -> None:
    """Raises only Refusal and RunFailed."""
    with logging_to(folder.log_file, rank), stop.listening():
        try:
            quiet_libraries()
            from runner.engines.job import run_job
            from runner.engines.world import join_world

            config = folder.read_config()
            with join_world(config.hardware) as world:
                run_job(config, folder, world)
        except (Exception, KeyboardInterrupt) as error:
            log.debug("The run stopped.", exc_info=True)
            if (shown := readable(error, folder)) is error:
                raise
            raise shown from error


def main() -> int:
    folder, rank = RunFolder(Path(sys.argv[1])), int(os.environ.get("RANK", "0"))
    try:
        work(folder, rank)
    except Exception as error:
        report_failure(folder, rank, error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
