from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.launch.job import do_job
from runner.sweep.launcher import Launcher


class InProcess(Launcher):
    """Runs each job as it is queued, in this process, which is quicker for tiny models."""

    def start(self, jobs):
        for job in self.unfinished(jobs):
            try:
                do_job(job.config, job.terms)
            except RunInterrupted:
                raise
            except (Refusal, RunFailed) as error:
                self.fail(job, str(error))

    def wait(self, jobs, go_on=None):
        pass
