"""A real three-node Slurm and a real sshd, on loopback, with throwaway keys."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.rigs import needs
from tests.support.serving import free_port, listens, wait_for

GRES = {"n1": ["gpu:h100:2", "nic:ib:1"], "n2": ["gpu:h100:1", "gpu:a100:2"], "plain": []}
# Slurm only asks that their files be devices.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full")


class Daemons:
    def __init__(self, folder, env):
        self.folder, self.env, self.running = folder, env, {}

    def start(self, name, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env={**os.environ, **self.env}
            )

    def ask(self, *command):
        return subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, **self.env}, check=False
        ).stdout


@contextmanager
def _daemons():
    if os.geteuid() and not os.environ.get("JIDO_ALL_TESTS"):
        pytest.skip("these daemons need root")
    # Short, since a socket's path is limited, and open, since munged insists.
    folder = Path(tempfile.mkdtemp(prefix="jido-", dir="/tmp"))
    folder.chmod(0o755)
    daemons = Daemons(folder, {})
    try:
        yield daemons
    finally:
        for process in reversed(daemons.running.values()):
            process.kill()
            process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _node_lines(folder, name):
    """Its line in slurm.conf, and its lines in gres.conf."""
    line = f"NodeName={name} NodeAddr=127.0.0.1 NodeHostname={name} Port={free_port()}"
    line += f" CPUs={max(os.cpu_count(), 4)} RealMemory=4000"
    if GRES[name]:
        line += " Gres=" + ",".join(GRES[name])
    specs = (each.split(":") for each in GRES[name])
    devices = [(gres, kind) for gres, kind, count in specs for _ in range(int(count))]
    return line, [
        f"NodeName={name} Name={gres} Type={kind} File={folder}/device{number}"
        for number, (gres, kind) in enumerate(devices)
    ]


@contextmanager
def slurm():
    """The partition `main` has the nodes with GPUs, and `all` has every node."""
    munged, controller, node = map(needs, ("munged", "slurmctld", "slurmd"))
    with _daemons() as cluster:
        folder = cluster.folder
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        places = [f"--{kind}={folder}/munge.{kind}" for kind in ("socket", "pid-file", "seed-file")]
        cluster.start(
            "munged", munged, "--foreground", "--force", f"--key-file={folder}/key", *places
        )
        for number, device in enumerate(DEVICES):
            (folder / f"device{number}").symlink_to(device)
        nodes, gres = zip(*(_node_lines(folder, name) for name in GRES), strict=True)
        (folder / "gres.conf").write_text("".join(f"{line}\n" for own in gres for line in own))
        settings = f"""
            ClusterName=test SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
            SlurmctldPort={free_port()} SlurmUser=root AuthInfo=socket={folder}/munge.socket
            StateSaveLocation={folder}/state SlurmctldPidFile={folder}/controller.pid
            SlurmdSpoolDir={folder}/%n SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none ReturnToService=2
            SlurmdParameters=config_overrides CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            GresTypes=gpu,nic SelectType=select/cons_tres SelectTypeParameters=CR_Core_Memory
            DefMemPerCPU=100 SchedulerParameters=sched_interval=1,batch_sched_delay=0
        """.split()
        partitions = "PartitionName=main Nodes=n[1-2] Default=YES", "PartitionName=all Nodes=ALL"
        (folder / "slurm.conf").write_text("\n".join([*settings, *nodes, *partitions, ""]))
        cluster.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        wait_for((folder / "munge.socket").exists, "munged")
        cluster.start("controller", controller, "-D")
        for name in GRES:
            cluster.start(name, node, "-D", "-N", name)
        wait_for(lambda: cluster.ask("sinfo", "-hN", "-o%T").split() == ["idle"] * 5, "Slurm")
        yield cluster


@contextmanager
def sshd(*settings):
    """Any host name leads to it, except `down`. `stranger` is not among the known hosts.

    `keyless` has no key that it takes, and `behind-NAME` is reached by a jump through NAME.
    """
    program, port = needs("sshd"), free_port()
    with _daemons() as server:
        folder = server.folder
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "sshd.conf").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUsePAM no\n"
            f"AcceptEnv *\nSetEnv JIDO_HOME={folder}/home\n"
            + "".join(f"{line}\n" for line in settings)
        )
        (folder / "known").write_text(f"test {(folder / 'host.pub').read_text()}")
        server.config, server.port = folder / "ssh.conf", port
        jumps = (f"Host behind-{name}\n  ProxyJump {name}\n" for name in ("a", "down", "keyless"))
        server.config.write_text(
            f"{''.join(jumps)}Host keyless\n  PubkeyAuthentication no\n"
            f"Host down\n  Port {free_port()}\nHost stranger\n  HostKeyAlias stranger\n"
            f"Host *\n  HostName 127.0.0.1\n  Port {port}\n  User {getpass.getuser()}\n"
            f"  IdentityFile {folder}/user\n  HostKeyAlias test\n"
            f"  UserKnownHostsFile {folder}/known\n"
            "  StrictHostKeyChecking no\n  SendEnv PIP_* *_proxy *_PROXY *_CA_BUNDLE SSL_CERT_*\n"
        )
        os.makedirs("/run/sshd", exist_ok=True)
        server.start("sshd", program, "-D", "-e", "-f", folder / "sshd.conf")
        wait_for(lambda: listens(port), "sshd")
        yield server
