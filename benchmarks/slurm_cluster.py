"""A real SLURM of one node, with its files in one folder and a network of its own."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

PROGRAMS = "munged slurmctld slurmd sbatch scancel scontrol sinfo squeue srun ip unshare".split()
INSTALL = "apt-get install slurmctld slurmd slurm-client munge iproute2 util-linux"

#: The node claims this memory, and more cores than it has. Neither is enforced, so all jobs run side by side.
MEGABYTES = 10_000

CONFIGURATION = """\
ClusterName=campaign
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
MailProg=/bin/true

# A job that is requeued waits until its credential has expired, which by default takes two minutes.
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10

StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid

# These leave the machine's cgroups alone. Not linuxproc: it loses sight of a trainer whose shell has died, which then
# has all the time it wants to save.
ProctrackType=proctrack/pgid
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none

SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=1
SchedulerParameters=sched_interval=2,bf_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600

SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=64 RealMemory={megabytes}
PartitionName=safe Nodes=ALL PriorityTier=2 PreemptMode=OFF Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
PartitionName=low Nodes=ALL PriorityTier=1
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=20
"""


def ask(*command, cwd=None):
    """What the command prints."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def wait_until(is_so, seconds):
    """Whether it became so in time."""
    deadline = time.monotonic() + seconds
    while not is_so():
        if time.monotonic() > deadline:
            return False
        time.sleep(1)
    return True


def enter_a_network_of_its_own():
    """SLURM and torchrun listen on all interfaces. So this starts the program again where there is only loopback."""
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin"
    if missing := [name for name in PROGRAMS if shutil.which(name) is None]:
        sys.exit(f"Not found: {', '.join(missing)}. Install with: {INSTALL}")
    if os.geteuid() != 0:
        sys.exit("This needs root, for slurmd and for a network namespace.")

    # In a new namespace no interface is up, not even loopback.
    if ask("ip", "link", "show", "up"):
        os.execvp("unshare", ["unshare", "-n", sys.executable, *sys.orig_argv[1:]])
    ask("ip", "link", "set", "lo", "up")
    # SLURM looks addresses up with AI_ADDRCONFIG, which finds none while 127.0.0.1 is the only one.
    ask("ip", "address", "add", "127.0.0.2/8", "dev", "lo")


def release():
    """Such as (22, 5)."""
    year, month = re.search(r"(\d+)\.(\d+)", ask("slurmd", "-V")).groups()
    return int(year), int(month)


def is_idle():
    """Whether no job waits, runs or is being cleared away."""
    return not ask("squeue", "--noheader")


@contextmanager
def daemon(folder, *command):
    with open(folder / f"{command[0]}.log", "w") as log:
        # In a session of its own, so that it outlives a Ctrl-C and the jobs can still be cancelled.
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def expect(is_up, folder, *names):
    if not wait_until(is_up, 30):
        logs = [(folder / f"{name}.log").read_text()[-2000:] for name in names]
        sys.exit("\n".join([*logs, f"{' and '.join(names)} did not come up."]))


def node_is_up():
    return subprocess.run(["sinfo", "--noheader", "--format=%t"], capture_output=True).stdout.strip() == b"idle"


@contextmanager
def cluster(folder):
    """While this is entered, SLURM's commands speak to the new cluster."""
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    key = folder / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(os.urandom(128))

    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, megabytes=MEGABYTES))
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_", "SCANCEL_", "SINFO_", "SQUEUE_")):
            del os.environ[name]
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    with ExitStack() as stack:
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        stack.enter_context(daemon(folder, "munged", "--foreground", *options))
        expect((folder / "munge.socket").exists, folder, "munged")

        stack.enter_context(daemon(folder, "slurmctld", "-D"))
        stack.enter_context(daemon(folder, "slurmd", "-D"))
        expect(node_is_up, folder, "slurmctld", "slurmd")
        try:
            yield
        finally:
            # Jobs would outlive the daemons.
            if jobs := ask("squeue", "--noheader", "--format=%F").split():
                subprocess.run(["scancel", *set(jobs)])
                wait_until(is_idle, 60)
