"""One of two ranks that share a GPU. `tests/gpu` and `benches/gpu` start both.

RANK is 0 or 1. `check` verifies all_reduce, all_gather and send. `loop` reduces until NCCL fails. `time` prints the
milliseconds of an all_reduce of 64 MiB.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]

LARGE = 16 << 20


def values(count: int, rank: int) -> torch.Tensor:
    return (torch.arange(count, device="cuda") % 1021 * (rank + 1) + rank).float()


def check(rank: int) -> None:
    for count in (1, 1000, 1 << 18, LARGE + 3):
        total = values(count, rank)
        dist.all_reduce(total)
        assert torch.equal(total, values(count, 0) + values(count, 1)), f"all_reduce of {count}"
        gathered = [torch.empty(count, device="cuda") for _ in range(2)]
        dist.all_gather(gathered, values(count, rank))
        assert all(torch.equal(part, values(count, its)) for its, part in enumerate(gathered)), f"all_gather of {count}"
        message = values(count, rank)
        (dist.send if rank == 0 else dist.recv)(message, 1 - rank)
        assert torch.equal(message, values(count, 0)), f"send of {count}"
    if rank == 0:
        subprocess.run([os.environ["SOFTFABRIC"], "status"], check=True)
    dist.barrier()


def reduce_once(data: torch.Tensor) -> float:
    began = time.perf_counter()
    dist.all_reduce(data)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def main(rank: int, mode: str, meeting: Path) -> None:
    dist.init_process_group("nccl", f"file://{meeting}", rank=rank, world_size=2, device_id=torch.device("cuda:0"))
    data = torch.zeros(LARGE, device="cuda")
    if mode == "check":
        check(rank)
    elif mode == "time":
        print(f"{statistics.median([reduce_once(data) for _ in range(15)][4:]) * 1e3:.1f}", flush=True)
    else:
        while True:
            reduce_once(data)
            print("reduced", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
