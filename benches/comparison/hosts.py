"""Two hosts on one machine, from `softfabric cluster`."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from .launch import BenchError, Cable, Hosts, Launcher, require


@contextmanager
def two_hosts(launcher: Launcher, cable: Cable) -> Iterator[Hosts]:
    fabric = f"--fabric=compare-hosts-{os.getpid()}"
    # On iWARP the cluster leaves the RoCE port to the fabrics of the binaries that are measured.
    start = [str(launcher.cluster), "cluster", fabric, "--link=iwarp", f"--mtu={cable.mtu}", "sh", "-c", "echo; cat"]
    with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=launcher.scratch) as cluster:
        if not (cluster.stdout and cluster.stdout.readline()):
            raise BenchError("the cluster did not start")
        server, client = ((str(launcher.cluster), "on", fabric, host) for host in ("host1", "host2"))
        for on_host in (server, client) if cable.loss_percent else ():
            require("nft", "nftables")
            rule = f"udp dport 4791 numgen random mod 100 < {cable.loss_percent} drop"
            table = f"table inet loss {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
            launcher.alone([*on_host, "--admin", "nft", table])
        yield Hosts("10.77.0.1", "eth0", server, client)
