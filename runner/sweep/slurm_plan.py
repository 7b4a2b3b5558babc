"""Prints what a sweep or a race would send to SLURM: each submission's request in words, and its batch script."""

import logging
from collections.abc import Sequence
from typing import Any

from runner.core.errors import counted
from runner.core.redaction import without_shell_secrets
from runner.launch.plan import rough_duration, training_seconds
from runner.launch.slurm_request import SlurmRequest
from runner.sweep.executor import SweepJob
from runner.sweep.setup import Sweep
from runner.sweep.slurm import ClusterExecutor, batch_script

log = logging.getLogger(__name__)

CLUSTER_DEFAULT = "the cluster's default"


def show_submissions(sweep: Sweep, jobs: Sequence[SweepJob]) -> None:
    """Show each submission that starting these jobs would make."""
    assert isinstance(sweep.executor, ClusterExecutor)
    arrays = sweep.executor.planned_arrays(jobs)
    if not arrays:
        log.info("Nothing is left to submit.")
        return
    for number, array in enumerate(arrays, start=1):
        log.info("\nSLURM submission %d of %d, with %s:", number, len(arrays), counted(len(array), "job"))
        for job in array:
            log.info("  * %s", job.label)
        _show_submission(array)
        for job in array:
            if job.config.train.pause_at is None:  # in a round of a race, a job trains only a part of its steps
                _warn_if_time_runs_out(job, training_seconds(sweep.checker.resolution(job)))
    log.info("Nothing was submitted.")


def show_trial_submissions(sweep: Sweep) -> None:
    """Show the submission of one trial of a search, for each distinct request. Every trial is submitted by itself."""
    for job in {repr(job.request): job for job in sweep.jobs}.values():
        log.info("\nSLURM submission of one trial, such as %s:", job.label)
        _show_submission([job])
    log.info("Nothing was submitted.")


def _show_submission(jobs: Sequence[SweepJob]) -> None:
    """Show the request and the batch script of jobs that are submitted together."""
    request = jobs[0].request
    assert isinstance(request, SlurmRequest)
    log.info("Request, for each job:")
    for name, value in _describe_request(request, len(jobs)).items():
        log.info("  %-16s %s", name, value)

    script = batch_script(jobs)
    shown = without_shell_secrets(script)
    if shown == script:
        log.info("Batch script:\n%s", shown)
    else:
        log.info("Batch script, with its credentials hidden:\n%s", shown)


def _warn_if_time_runs_out(job: SweepJob, seconds: float | None) -> None:
    """Warn if the estimated time of a job's whole training is more than its time limit and requeues allow."""
    request = job.request
    assert isinstance(request, SlurmRequest)
    minutes = _sbatch_options(request)["time"]
    if not seconds or not minutes or not isinstance(minutes, int):
        return
    allowed = 60 * minutes * (1 + request.max_timeouts)
    if seconds > allowed:
        log.warning(
            "%s needs roughly %s in all, and its time limit and requeues allow %s. Raise hydra.launcher.timeout_min, "
            "or repeat the command to go on when the job has stopped.",
            job.label,
            rough_duration(seconds),
            rough_duration(allowed),
        )


def _sbatch_options(request: SlurmRequest) -> dict[str, Any]:
    """Return a request's options. As in the script, an additional parameter replaces the launcher's of that name."""
    additional = request.parameters["additional_parameters"]
    return request.parameters | {name.replace("-", "_"): value for name, value in additional.items()}


def _describe_request(request: SlurmRequest, job_count: int) -> dict[str, object]:
    """Return a request's main figures by name, for a submission of so many jobs."""
    options = _sbatch_options(request)
    described: dict[str, object] = {"partition": options.get("partition", CLUSTER_DEFAULT)}
    described |= {name: options[name] for name in ("account", "qos", "constraint") if name in options}
    described["nodes"] = options["nodes"]
    described["GPUs per node"] = options.get("gpus_per_node") or options.get("gres") or "none"
    if "cpus_per_gpu" in options:
        described["CPUs per GPU"] = options["cpus_per_gpu"]
    else:
        described["CPUs per node"] = options["cpus_per_task"]
    if "mem_per_gpu" in options:
        described["memory per GPU"] = options["mem_per_gpu"]
    elif "mem_per_cpu" in options:
        described["memory per CPU"] = options["mem_per_cpu"]
    else:
        described["memory per node"] = options.get("mem", CLUSTER_DEFAULT)

    limit = options["time"]
    if limit == 0:
        described["time limit"] = "none"
    else:
        unit = " min" if isinstance(limit, int) else ""
        described["time limit"] = f"{limit}{unit}; the job saves {options['signal_delay_s']} s before it"
    described["array"] = "none"
    if job_count > 1:
        described["array"] = f"{job_count} jobs, up to {min(job_count, options['array_parallelism'])} at a time"
    described["requeues"] = "none"
    if options.get("requeue") and request.max_timeouts:
        described["requeues"] = f"up to {request.max_timeouts} at the time limit, and after any preemption"
    elif options.get("requeue"):
        described["requeues"] = "only after a preemption"
    return described
