import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.plans import SETTINGS, Plan
from tests.cluster.support import environment, free_port, run, wait_until
from tests.run.runs import Runner, corpus

NODES = ("node1", "node2")
SLURM_CONF = """\
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
MessageTimeout=100
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """Trains in this one process, on its eight devices."""
    return Runner(corpus(tmp_path_factory.mktemp("text") / "cats.txt"))


@pytest.fixture(scope="session")
def one_process(runner, tmp_path_factory):
    return runner(tmp_path_factory.mktemp("one_process"), **SETTINGS)


@pytest.fixture(scope="session")
def new_plan(runner, tmp_path_factory):
    return lambda: Plan(tmp_path_factory.mktemp("job[1]"), runner)


def find_tool(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    return path or pytest.fail(f"{name} is missing; .ci/install-cluster-tools installs it")


class Slurm:
    def __init__(self, folder):
        # Its node names resolve nowhere, so jobs are told where rank 0 is.
        self.env = environment(SLURM_CONF=folder / "slurm.conf", MASTER_ADDR="127.0.0.1")

    def __call__(self, *command, cwd=None):
        done = run(*command, env=self.env, cwd=cwd)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, number):
        return dict(word.split("=", 1) for word in self("scontrol", "-o", "show", "job", number).split() if "=" in word)

    def ended(self, number):
        job = self.job(number)
        return job if job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL") else None


@pytest.fixture(scope="session")
def slurm():
    """A real Slurm of two nodes on loopback, each with two dummy devices that it takes for GPUs."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short: it holds sockets
        _write_slurm_files(folder)
        slurm = Slurm(folder)
        daemons = {}

        def start(label, name, *flags):
            log = stack.enter_context((folder / f"{label}.log").open("w"))
            daemons[label] = subprocess.Popen([find_tool(name), *flags], env=slurm.env, stdout=log, stderr=log)
            stack.callback(daemons[label].wait)
            stack.callback(daemons[label].terminate)

        def dead():
            return [(folder / f"{label}.log").read_text() for label, d in daemons.items() if d.poll() is not None]

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, unless=dead)
        start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: run("sinfo", "-h", "-o", "%D %t", env=slurm.env).stdout.strip() == "2 idle", unless=dead)
        yield slurm
        slurm("scancel", "--partition=all")
        wait_until(lambda: not slurm("squeue", "-h"), unless=dead)


def _write_slurm_files(folder):
    folder.chmod(0o755)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "gpu0").symlink_to("/dev/null")
    (folder / "gpu1").symlink_to("/dev/zero")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    nodes = [f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2 Gres=gpu:2" for node in NODES]
    names = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser()}
    text = SLURM_CONF.format(folder=folder, port=free_port(), nodes="\n".join(nodes), **names)
    (folder / "slurm.conf").write_text(text)
