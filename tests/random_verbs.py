#!/usr/bin/env python3
"""Makes the same random calls of verbs and rdma_cm here and on Linux's Soft-RoCE, and fails on an unlisted difference.

DRIVER controls a machine with Soft-RoCE, as for tests/kernel-peer. That machine must be able to run a program that is
compiled on this one. docs/compatibility.md explains each listed difference.
"""

import argparse
import base64
import gzip
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LINKS = {"one host": [], "RoCE": ["--wire"], "InfiniBand": ["--link", "ib"]}
# How long a trial gives the device for what no completion announces. Trials that differ run again with the next.
SETTLE_MICROSECONDS = [3_000, 30_000, 300_000]
# A command line for the other machine must stay short.
CHUNK = 60_000

# For each trial, what it does and then its results by name.
Trials = dict[str, dict[str, str]]


class Difference(NamedTuple):
    """In trials that match `trials`, we print `ours` and Soft-RoCE prints `theirs`.

    The named fields may then differ. With none named, the two texts count as the same and all else must be.
    """

    name: str
    trials: str
    ours: str
    theirs: str
    fields: str = ""


WHAT_FOLLOWS = "sends states receives events source target buffers"
LOCAL_KEY = "unknown_lkey|local_region"
KNOWN_IN_VERBS = [
    Difference("no event for a refused request", "", " responder=QP_(ACCESS|REQ)_ERR", ""),
    Difference("no event for the last WQE", " srq", " responder=QP_LAST_WQE_REACHED", ""),
    Difference("no flush after a failed bind", "window_", "MW_BIND_ERR", "MW_BIND_ERR", "receives"),
    Difference("no flush of a receive posted in ERR", "ERR receive", "completions: 2=5", "completions:"),
    Difference("status of a bad lkey", f"{LOCAL_KEY}|receive_", "LOC_PROT_ERR", "LOC_QP_OP_ERR"),
    Difference("status of a short receive", "short_receive", "LOC_LEN_ERR", "LOC_QP_OP_ERR"),
    Difference("status of a send to a short receive", "short_receive", "REM_INV_REQ_ERR", "REM_OP_ERR"),
    Difference("status of a refused write's receive", r"\*write_imm", "LOC_ACCESS_ERR", "REM_ACCESS_ERR"),
    Difference("ERR for SQE", "U[CD] ", "states: (RTS )?SQE", "states: (RTS )?ERR", "states receives"),
    Difference("bytes of a failed request", LOCAL_KEY, "LOC_PROT_ERR", "LOC_(PROT|QP_OP)_ERR", "source target"),
    Difference("bytes of a failed request", r"no_receive.*\*?write_imm", "", "", "target"),
    Difference("bounds of a window", "past_window", "", "states: RTS RTS", WHAT_FOLLOWS),
    Difference("flag of an invalidation", "invalidates_window", ",inv=1", ""),
    Difference("invalidating an unknown rkey", "invalidates_unknown", "REM_ACCESS_ERR", "REM_INV_REQ", WHAT_FOLLOWS),
    Difference("local invalidation on UC", "UC window_invalidated", "op6", "LOC_QP_OP_ERR", f"binds {WHAT_FOLLOWS}"),
    Difference("misaligned atomic", "misaligned", "REM_INV_REQ_ERR", "post: EINVAL", f"post {WHAT_FOLLOWS}"),
    Difference("datagram that does not fit", "UD short_receive", "", "LOC_QP_OP_ERR", WHAT_FOLLOWS),
    Difference("datagram above the MTU", "UD above_mtu", "LOC_LEN_ERR", "", WHAT_FOLLOWS),
    Difference("region under a window", "deregister_under_window", "deregister: EBUSY", "deregister: EINVAL"),
    Difference("attribute out of range", "rd_atomic=255|path_mtu=0|pkey_index=999|retry_cnt=8", "EINVAL", "ok"),
    Difference("page of an empty region", "length=0", "register: ok", "EFAULT", "register free_its_pd deregister"),
    Difference("region that cannot be read", "protection=0", "EFAULT", "", "register free_its_pd deregister"),
    # InfiniBand needs no GRH, and its GID table has one entry.
    Difference("not an Ethernet port", "InfiniBand (create_ah no_grh|query_tables.*empty)", "", "", "*"),
]
ENDS = "client_events server_events client_qp server_qp"
UNCONNECTED = "TCP client (bound|address_|route_).*init_qp_attr RT"
KNOWN_IN_RDMA_CM = [
    Difference("timeout of a path", "", "timeout=17", "timeout=(15|19)"),
    Difference("refused answer", "then (accept|establish)", "result: EINVAL", "result: EINVAL", ENDS),
    Difference("disconnect before ESTABLISHED", "TCP server (accepted|replied).*then disconnect", "", "", ENDS),
    Difference("end of a failed reply", "TCP .* accepted", "CONNECT_ERROR", r"CONNECT_ERROR\(status=-1,", ENDS),
    Difference("attributes for another state", "init_qp_attr ERR", "result: EINVAL", "result: ok mask=[37]", "result"),
    Difference("attributes for another state", UNCONNECTED, "result: EINVAL", "result: ok mask=39 ", "result"),
    Difference("attributes for another state", "UDP.*init_qp_attr RT", "result: ok", "result: ok mask=71 ", "result"),
    # There the subnet's path record gives the timeout and the MTU, and a path needs no GRH.
    Difference("not an Ethernet port", "InfiniBand.*timeout_before_route=24", "timeout=17", "timeout=24"),
    Difference("not an Ethernet port", "InfiniBand", "path=5,0,0,0", r"path=3,1,64,\d+"),
]
KNOWN = {"verbs": KNOWN_IN_VERBS, "rdma_cm": KNOWN_IN_RDMA_CM}


def parse(output: str) -> Trials:
    trials = {}
    for line in output.splitlines():
        head, *fields = line.split(" | ")
        number, _, what = head.partition(" ")
        trials[number] = {"what": what} | {field.split(":")[0].replace(" ", "_"): field for field in fields}
    return trials


def explain(listed: list[Difference], link: str, ours: dict[str, str], theirs: dict[str, str]) -> set[str] | None:
    """The names of the known differences between two runs of a trial, or None if they do not account for all."""
    names, fields = set(), ours.keys() | theirs.keys()
    texts = [" | ".join(trial.values()) for trial in (ours, theirs)]
    pairs = {field: (ours.get(field, ""), theirs.get(field, "")) for field in fields}
    for known in listed:
        subjects = f"{link} {ours['what']}", *texts
        if not all(map(re.search, (known.trials, known.ours, known.theirs), subjects)):
            continue
        for field, (left, right) in pairs.items():
            if left == right:
                continue
            if known.fields == "*" or field in known.fields.split():
                pairs[field] = (right, right)
                names.add(known.name)
            elif not known.fields and re.search(known.ours, left) and (found := re.search(known.theirs, right)):
                pairs[field] = (re.sub(known.ours, found.group(), left), right)
                names.add(known.name)
    return names if all(left == right for left, right in pairs.values()) else None


def run(*words: str | Path) -> str:
    finished = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    if finished.returncode:
        sys.exit(f"{finished.stdout[-2000:]}\n{words[0]} failed with {finished.returncode}")
    return finished.stdout


def install(driver: str, program: Path) -> None:
    text = base64.b64encode(gzip.compress(program.read_bytes())).decode()
    for start in range(0, len(text), CHUNK):
        run(driver, "guest", f"printf %s {text[start : start + CHUNK]} >>/tmp/random_verbs.text")
    run(driver, "guest", "cd /tmp; base64 -d random_verbs.text | gunzip >random_verbs; chmod +x random_verbs")


def compare(subject: str, seeds: range, on_theirs: Callable[..., str], on_ours: Callable[..., str]) -> bool:
    left = {link: list(map(str, seeds)) for link in LINKS}
    explained: dict[tuple[str, str], set[str]] = {}
    for settle in SETTLE_MICROSECONDS:
        theirs = parse(on_theirs(subject, str(settle), *sorted(set().union(*left.values()))))
        unexplained = []
        for link, trials in left.items():
            ours = parse(on_ours(link, subject, str(settle), *trials)) if trials else {}
            for number, trial in ours.items():
                if (names := explain(KNOWN[subject], link, trial, theirs[number])) is None:
                    unexplained.append((link, number, trial, theirs[number]))
                else:
                    explained[link, number] = names
        left = {link: [row[1] for row in unexplained if row[0] == link] for link in LINKS}
        if not unexplained:
            break
        print(f"{len(unexplained)} trials differ after {settle} µs", flush=True)
    for name, count in Counter(name for names in explained.values() for name in names).most_common():
        print(f"{count:6} {name}")
    for link, number, *sides in unexplained:
        print(f"DIFFERENT on {link}: {number}", *(" | ".join(side.values()) for side in sides), sep="\n    ")
    same = sum(not names for names in explained.values())
    listed = len(explained) - same
    print(f"{subject}: {same} trials the same, {listed} with listed differences, {len(unexplained)} with others")
    return not unexplained


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", metavar="DRIVER")
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--only", choices=KNOWN, help="compare one library's calls")
    arguments = parser.parse_args()
    driver, softfabric = arguments.driver, os.environ.get("SOFTFABRIC", ROOT / "target/release/softfabric")
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "random_verbs")
        sources = (ROOT / "crates/cli/tests/c/random_verbs").glob("*.c")
        options = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-Wall", "-Werror", "-s", "-pthread"]
        run("cc", *options, "-o", program, *sources, "-libverbs", "-lrdmacm")

        def on_theirs(*words: str) -> str:
            return run(driver, "guest", f"/tmp/random_verbs {' '.join(words)}")

        def on_ours(link: str, *words: str) -> str:
            flags = ["--quiet", "--fabric", "random-verbs", *LINKS[link]]
            return run(driver, "host", softfabric, "run", *flags, "--", program, *words)

        run(driver, "up", "rxe")
        try:
            install(driver, program)
            seeds = range(arguments.first, arguments.first + arguments.seeds)
            subjects = [arguments.only] if arguments.only else KNOWN
            return sum(not compare(subject, seeds, on_theirs, on_ours) for subject in subjects)
        finally:
            run(driver, "down")


if __name__ == "__main__":
    sys.exit(main())
