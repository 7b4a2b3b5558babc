"""Works out what a job asks SLURM for: resources from the `hardware` section, and the rest from `hydra.launcher`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.sections.hardware import HardwareConfig
from runner.core.errors import Refusal

# hydra.launcher's names for sbatch's.
RENAMED = {"name": "job_name", "timeout_min": "time"}
# sbatch reads these as a pattern, an escape or the end of a line, and has no way to quote them.
UNQUOTABLE = re.compile(r"%(?![jAa])|[\\\n]")


@dataclass(frozen=True)
class SlurmRequest:
    """What submitit needs in order to submit a job."""

    log_folder: str  # %j stands for the job's id
    max_timeouts: int
    parameters: dict[str, Any]  # of submitit.SlurmExecutor


def make_request(
    hardware: HardwareConfig, launcher: dict[str, Any], sweep_folder: Path, server_gpus: int = 0
) -> SlurmRequest:
    """Return the request for a job on this hardware, or refuse settings that SLURM could not honour.

    `launcher` holds the keys of hydra-submitit-launcher's `submitit_slurm`. `server_gpus` are for sampling.
    """
    if hardware.device == "auto" or (hardware.device == "cuda" and hardware.processes is None):
        raise Refusal(
            f"hardware={hardware.name} leaves open what to ask SLURM for. Name it, such as hardware=8xa100 or "
            "hardware=cpu, or set hardware.device and hardware.processes."
        )
    given = {RENAMED.get(key, key): value for key, value in launcher.items() if value is not None and key != "_target_"}
    log_folder = str(Path(given.pop("submitit_folder")).expanduser().resolve())
    max_timeouts = given.pop("max_num_timeout")
    if UNQUOTABLE.search(log_folder) or ("%" in str(sweep_folder) and log_folder.startswith(str(sweep_folder))):
        raise Refusal(
            f"SLURM cannot write its logs to {log_folder}, because of a %, a backslash or a line break. "
            "Set hydra.launcher.submitit_folder to a plainer path that ends in /%j."
        )

    extra = dict(given.pop("additional_parameters"))
    for key, value in (given | extra).items():
        if isinstance(value, str) and "\n" in value:
            raise Refusal(f"The SLURM option {key} has a line break, which would end it. Remove that.")
    if 0 < given["time"] * 60 <= given["signal_delay_s"]:
        raise Refusal(
            f"A job saves and leaves {given['signal_delay_s']} s before its time limit of {given['time']} min, so it "
            "would never train. Raise hydra.launcher.timeout_min, or lower hydra.launcher.signal_delay_s."
        )
    for option in extra:
        if option.replace("_", "-") in ("nodes", "ntasks", "ntasks-per-node"):
            raise Refusal(f"Remove {option} from hydra.launcher.additional_parameters: hardware.nodes decides it.")

    # Not every cluster requeues by default, and no node should outstay one that has failed.
    extra.setdefault("requeue", "no-requeue" not in extra and "no_requeue" not in extra)
    extra = {option: value for option, value in extra.items() if value is not False}
    resources = _resources(hardware, given, server_gpus)
    srun_args = ["--kill-on-bad-exit"]
    if "cpus_per_task" in resources:  # srun does not inherit it from sbatch
        srun_args.append(f"--cpus-per-task={resources['cpus_per_task']}")
    parameters = given | resources | {"additional_parameters": extra, "srun_args": srun_args}
    return SlurmRequest(log_folder, max_timeouts, parameters)


def _resources(hardware: HardwareConfig, given: dict[str, Any], server_gpus: int) -> dict[str, Any]:
    """Return the nodes, GPUs, CPUs and memory to ask for, and remove the launcher's keys for them from `given`.

    Those keys may fill a gap in `hardware`, and are refused if they contradict it.
    """
    processes = hardware.processes or 1
    gpus = 0
    if hardware.device == "cuda":
        gpus = processes + server_gpus

    def reconcile(key: str, hardware_key: str, hardware_value: int | None, unset: int | None = None) -> int | None:
        """Pop and return the launcher's `key`, or the hardware's value if it is None or `unset`. Refuse a conflict."""
        launcher_value = given.pop(key, None)
        if launcher_value in (None, unset):
            return hardware_value
        if hardware_value is not None and launcher_value != hardware_value:
            raise Refusal(
                f"hydra.launcher.{key}={launcher_value} contradicts hardware={hardware.name}, "
                f"which asks for {hardware_value}. State it once: remove that key, and set {hardware_key}."
            )
        return launcher_value

    if given.pop("tasks_per_node") != 1:
        raise Refusal("Each node runs one torchrun. Remove hydra.launcher.tasks_per_node, and set hardware.processes.")
    resources: dict[str, Any] = {"nodes": reconcile("nodes", "hardware.nodes", hardware.nodes, 1), "ntasks_per_node": 1}
    for key in ("gpus_per_node", "gpus_per_task"):
        reconcile(key, "hardware.processes on GPU hardware", gpus)

    # GPU types have other names on every cluster, so only `gres` or `constraint` can ask for one.
    gres_gpu_counts = re.findall(r"(?:^|,)(?:gres[:/])?gpu(?::[^,]*?)??(?::(\d+))?(?=,|$)", given.get("gres", ""))
    if gres_gpu_counts and sum(int(count or 1) for count in gres_gpu_counts) != gpus:
        raise Refusal(
            f"hydra.launcher.gres={given['gres']} does not ask for the {gpus} GPUs a node of hardware={hardware.name}."
        )
    if gpus and not gres_gpu_counts:
        resources["gpus_per_node"] = gpus

    cpus = reconcile("cpus_per_task", "hardware.cpus", hardware.cpus)
    memory = reconcile("mem_gb", "hardware.host_memory_gib", hardware.host_memory_gib)
    stated = {"cpus": cpus, "host_memory_gib": memory}
    for key, hardware_key in (
        ("cpus_per_gpu", "cpus"),
        ("mem_per_gpu", "host_memory_gib"),
        ("mem_per_cpu", "host_memory_gib"),
    ):
        if key in given and stated[hardware_key]:
            raise Refusal(
                f"hydra.launcher.{key} and hardware.{hardware_key} both say how much. Set one of them to null."
            )
    if "cpus_per_gpu" not in given:
        resources["cpus_per_task"] = cpus or processes
    if memory:
        resources["mem"] = f"{memory}G"
    return resources
