"""Two hosts on one machine: network namespaces joined by a veth pair. Making them needs root."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .launch import BenchError, Cable, Hosts, require

INTERFACE = "cable"
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def _run(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"{' '.join(words)}: {done.stderr.strip()} (the rows for two hosts need root)")
    return done.stdout


@contextmanager
def two_hosts(cable: Cable) -> Iterator[Hosts]:
    require("ip", "iproute2")
    server, client = names = (f"compare-{os.getpid()}-server", f"compare-{os.getpid()}-client")
    with ExitStack() as cleanup:
        for name in names:
            _run("ip", "netns", "add", name)
            cleanup.callback(_run, "ip", "netns", "delete", name)
        _run("ip", "-n", server, "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", client)
        for name, address in zip(names, ADDRESSES, strict=True):
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _run("ip", "-n", name, "link", "set", interface, "up")
            if cable.loss_percent:
                require("nft", "nftables")
                rule = f"udp dport 4791 numgen random mod 100 < {cable.loss_percent} drop"
                table = f"table inet loss {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
                _run("ip", "netns", "exec", name, "nft", table)
        # UCX passes over an interface that is not yet running.
        while any("state UP" not in _run("ip", "-n", name, "link", "show", INTERFACE) for name in names):
            time.sleep(0.05)
        yield Hosts(ADDRESSES[0], INTERFACE, ("ip", "netns", "exec", server), ("ip", "netns", "exec", client))
