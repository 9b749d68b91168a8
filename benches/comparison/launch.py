"""Starts pinned programs, alone or as a server and its client."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 120


class BenchError(Exception):
    """A measurement could not be taken."""


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise BenchError(f"{program} is missing: apt install {package}")


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass(frozen=True)
class _Running:
    command: Sequence[str]
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        """Waits for the program to succeed."""
        try:
            problem = f"exited with {status}" if (status := self.process.wait(TIMEOUT_SECONDS)) else None
        except subprocess.TimeoutExpired:
            problem = "timed out"
        text = self.log.read_text(errors="replace")
        if problem:
            raise BenchError(f"{shlex.join(self.command)} {problem}:\n{text}")
        return text


@dataclass(frozen=True)
class Cable:
    loss_percent: int = 0
    # RDMA's. Up to 1,024 the Ethernet MTU is 1,500, and above that 9,000.
    mtu: int = 1024


@dataclass(frozen=True)
class Hosts:
    """Where a server and its client run. By default, both here."""

    server_address: str = LOOPBACK
    interface: str | None = None
    server_prefix: Sequence[str] = ()
    client_prefix: Sequence[str] = ()


@dataclass(frozen=True)
class Launcher:
    softfabric: Path
    cpus: tuple[int, int]
    scratch: Path
    # The binary that makes hosts, also for a baseline.
    cluster: Path
    hosts: Hosts = field(default_factory=Hosts)
    # Each binary needs a fabric of its own, or it could meet an agent that the other has left running.
    fabric: str = "compare"
    # The prefix of an installation of Open MPI, or None for the one on PATH.
    mpi: Path | None = None

    def under_softfabric(self, link: str = "roce") -> list[str]:
        reach = [] if self.hosts.interface else ["--local-only"]
        return [str(self.softfabric), "run", "--link", link, "--fabric", f"{self.fabric}-{os.getpid()}", *reach, "--"]

    def build(self, name: str, *libraries: str, compiler: Sequence[str] = ("cc",)) -> Path:
        """Compiles NAME.c of this directory, once."""
        program = self.scratch / name
        if not program.exists():
            require("cc", "gcc")
            source = Path(__file__).with_name(f"{name}.c")
            self.alone([*compiler, "-O2", "-Wall", "-o", str(program), str(source), *libraries])
        return program

    @contextmanager
    def cpus_kept_awake(self) -> Iterator[None]:
        """A host moves a virtual CPU when it wakes, so two samples in a row would often be of different machines."""
        with ExitStack() as spinners:
            for cpu in self.cpus:
                spinners.enter_context(self._start(["chrt", "--idle", "0", "sh", "-c", "while :; do :; done"], {cpu}))
            yield

    def alone(self, command: Sequence[str]) -> str:
        """Runs it on the server's host."""
        with self._start(command, set(self.cpus), self.hosts.server_prefix) as program:
            return program.output()

    def _has_tcp_listener(self, port: int) -> bool:
        """Reads the kernel's table, because these servers would take a probing connection for their client."""
        sockets = (line.split() for line in self.alone(["sh", "-c", "cat /proc/net/tcp*"]).splitlines())
        return any(columns[1].endswith(f":{port:04X}") and columns[3] == "0A" for columns in sockets)

    def _has_rdma_listener(self, port: int) -> bool:
        status = [str(self.softfabric), "status", "--json", "--fabric", f"{self.fabric}-{os.getpid()}"]
        return f':{port}"' in self.alone(status)

    def pair(
        self, server_command: Sequence[str], client_command: Sequence[str], port: int, *, is_rdma_port: bool = False
    ) -> str:
        """Returns the client's output."""
        with self._start(server_command, {self.cpus[0]}, self.hosts.server_prefix) as server:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not (self._has_rdma_listener(port) if is_rdma_port else self._has_tcp_listener(port)):
                if server.process.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{shlex.join(server_command)} did not listen:\n{server.output()}")
                time.sleep(0.005)
            with self._start(client_command, {self.cpus[1]}, self.hosts.client_prefix) as client:
                output = client.output()
            server.output()
        return output

    @contextmanager
    def _start(self, command: Sequence[str], cpus: set[int], on_host: Sequence[str] = ()) -> Iterator[_Running]:
        with tempfile.NamedTemporaryFile(dir=self.scratch) as log:
            pinned = [*on_host, "taskset", "--cpu-list", ",".join(map(str, cpus)), *command]
            process = subprocess.Popen(pinned, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.scratch)
            try:
                yield _Running(command, process, Path(log.name))
            finally:
                process.kill()
                process.wait()
