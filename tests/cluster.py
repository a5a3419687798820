"""A real Slurm cluster of two machines, which are network namespaces joined only to each other."""

import os
import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager

import pytest
from helpers import unavailable, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node1 NodeAddr=10.77.0.1 CPUs=4
NodeName=node2 NodeAddr=10.77.0.2 CPUs=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES State=UP GraceTime=300
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
PartitionName=closed Nodes=ALL State=DOWN
"""


@contextmanager
def two_machines():
    """Two network namespaces, as command prefixes."""
    names = [f"dl{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    steps = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        steps += [
            f"-n {name} addr add 10.77.0.{number}/24 dev wire",
            f"-n {name} link set wire up",
            f"-n {name} link set lo up",
        ]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def ask(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


@contextmanager
def slurm_cluster(folder):
    """Run the block with Slurm's commands leading to a cluster whose files are in `folder`."""
    if not shutil.which("slurmctld"):
        unavailable("needs Slurm: install Debian's slurmctld, slurmd and slurm-client")
    with two_machines() as machines, pytest.MonkeyPatch.context() as patch:
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
        # The jobs need no control groups, and a namespace shows none to find the version by.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for name in ("bin", "spool-node1", "spool-node2"):
            (folder / name).mkdir()
        for name in ("sbatch", "squeue", "scancel", "sinfo", "scontrol", "srun"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {" ".join(machines[0])} {shutil.which(name)} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        (folder / "bin/srun").rename(folder / "bin/srun-from-outside")  # a job's own srun must stay on its machine
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        commands = [[*machines[0], "slurmctld", "-D"]]
        commands += [[*machine, "slurmd", "-D", "-N", f"node{number}"] for number, machine in enumerate(machines, 1)]
        with (folder / "daemons.log").open("w") as log:
            daemons = [subprocess.Popen(command, stdout=log, stderr=log) for command in commands]
        try:
            wait_until(lambda: ask("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle", timeout=60)
            yield
        finally:
            ask("scancel", "--user=root")
            try:
                wait_until(lambda: not ask("squeue", "-h"), timeout=60)
            finally:
                for daemon in daemons:
                    daemon.kill()
                    daemon.wait()
