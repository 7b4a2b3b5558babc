"""A real SLURM of two nodes on this machine's loopback, with its own key, ports and state. It needs root."""

import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from runner.core.environment import temporary_environment
from tests.support.faults import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
NODES = ("n1", "n2")
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"

CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={root}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
EnforcePartLimits=ALL
KillWait=200
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=32 RealMemory=300000 Gres=gpu:a100:8
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=32 RealMemory=300000 Gres=gpu:a100:8
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2 PreemptMode=off
"""


def is_available():
    return os.geteuid() == 0 and all(shutil.which(program, path=SEARCH_PATH) for program in PROGRAMS)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120).stdout.strip()


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _daemon(root, program, *arguments):
    with (root / f"{program}.log").open("ab") as log:
        command = [shutil.which(program, path=SEARCH_PATH), *arguments]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield
    finally:
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@contextmanager
def running_cluster():
    # A short path, since it holds sockets.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, ExitStack() as stack:
        root = Path(name)
        root.chmod(0o755)
        for folder in ("state", *NODES):
            (root / folder).mkdir()
        for index in range(8):  # SLURM wants a device for each GPU, and these are copies of /dev/null
            os.mknod(root / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (root / "gres.conf").write_text(f"Name=gpu Type=a100 File={root}/gpu[0-7]\n")
        host = socket.gethostname().partition(".")[0]
        (root / "slurm.conf").write_text(CONF.format(root=root, host=host, ports=_free_ports(3)))
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)

        stack.enter_context(temporary_environment({"SLURM_CONF": str(root / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}))
        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(_daemon(root, "munged", "--foreground", f"--socket={root}/munge.sock", *files))
        wait_until((root / "munge.sock").exists, "munged")
        stack.enter_context(_daemon(root, "slurmctld", "-D", "-c"))
        for node in NODES:
            stack.enter_context(_daemon(root, "slurmd", "-D", "-N", node))
        wait_until(lambda: slurm("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle", "both nodes")
        try:
            yield root
        finally:
            slurm("scancel", "--signal=KILL", "--user=root")
            slurm("scancel", "--user=root")
            wait_until(lambda: not slurm("squeue", "-h"), "the last jobs to end")
