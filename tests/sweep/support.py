import re

from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.launch.job import train_and_score
from runner.sweep.executor import Executor


class InProcess(Executor):
    """Runs each job as it is queued, in this process, which is quicker for tiny models."""

    def start(self, jobs):
        for job in self.skip_done(jobs):
            try:
                train_and_score(job.config, job.spec)
            except RunInterrupted:
                raise
            except (Refusal, RunFailed) as error:
                self.fail(job, str(error))

    def wait(self, jobs, should_continue=None):
        pass


def planned_scripts(output):
    """The batch scripts that a plan has printed."""
    return re.findall(r"^#!/bin/bash$.*?^srun [^\n]*", output, re.DOTALL | re.MULTILINE)
