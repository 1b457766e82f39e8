"""Times all-reduces and a DDP step on the CPU, with Gloo and with Weftline, and prints Markdown tables.

    torchrun --standalone --nproc-per-node 2 against_gloo.py [--tcp]

Each time is that of the slowest rank, and the median of several rounds, in which the backends take turns.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

SIZES = [8 << 3 * step for step in range(9)]
# The width, the layers and the rows for each rank.
MODELS = [(256, 4, 32), (1024, 8, 32), (2048, 8, 256)]
ROUND_SECONDS = 0.2

Step = Callable[[], object]


def seconds_per_call(step: Step, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    slowest = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def race(steps: list[Step], rounds: int) -> list[float]:
    for step in steps:
        seconds_per_call(step, 2)
    calls = [max(int(ROUND_SECONDS / seconds_per_call(step, 2)), 1) for step in steps]
    times = [[seconds_per_call(step, count) for step, count in zip(steps, calls)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def all_reduce(size: int, group: Any) -> Step:
    tensor = torch.full([size // 4], dist.get_rank() + 1.0)
    dist.all_reduce(tensor, group=group)
    if not tensor.eq(sum(range(dist.get_world_size() + 1))).all():
        raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum")
    tensor.zero_()
    return lambda: dist.all_reduce(tensor, group=group)


def ddp_step(width: int, layers: int, rows: int, group: Any) -> Step:
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    model = DistributedDataParallel(nn.Sequential(*blocks), process_group=group)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(rows, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def name(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size >> 10 * unit} {['B', 'KiB', 'MiB'][unit]}"


def show(*cells: str) -> None:
    if dist.get_rank() == 0:
        print(f"| {' | '.join(cells)} |" if cells else "", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tcp", action="store_true", help="keep Weftline to TCP, which Gloo always uses")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.tcp:
        os.environ.update(WEFTLINE_DISABLE="shm,p2p", WEFTLINE_NET="tcp")
    dist.init_process_group("weftline")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]

    show("All-reduce of f32", "Gloo, µs", "Weftline, µs", "Ratio")
    show(*["---"] * 4)
    for size in SIZES:
        gloo, ours = race([all_reduce(size, group) for group in groups], options.rounds)
        show(name(size), f"{gloo * 1e6:.1f}", f"{ours * 1e6:.1f}", f"{gloo / ours:.2f}")
    show()
    show("DDP step", "Gloo, ms", "Weftline, ms", "Ratio")
    show(*["---"] * 4)
    for width, layers, rows in MODELS:
        gloo, ours = race([ddp_step(width, layers, rows, group) for group in groups], options.rounds)
        model = f"{layers} layers of width {width}, {rows} rows"
        show(model, f"{gloo * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{gloo / ours:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
