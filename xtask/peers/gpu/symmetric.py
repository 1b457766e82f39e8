#!/usr/bin/env python3
"""Times the all-reduces of PyTorch's symmetric memory as `harness` times a library, and prints the same lines.

usage: symmetric.py RANKS processes all_reduce:TYPE:BYTES...

The ranks are processes on GPU 0, so MPS must be running.
"""

import json
import os
import signal
import statistics
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# The most time for the set-up or one case, after which it counts as hung.
PATIENCE_S = 60
# About 5 ms, in which the host queues the graphs, so that it is not the host that is timed.
HEAD_START_CYCLES = 10_000_000


def settle():
    torch.cuda.synchronize()
    dist.barrier()


def greatest(figure):
    figures = torch.tensor([figure], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.item()


def input_of(rank, like):
    """Integers below 32, so that a sum of 8 is exact in bf16 and in any order."""
    generator = torch.Generator(like.device).manual_seed(rank)
    return torch.randint(32, like.shape, generator=generator, device=like.device).to(like.dtype)


def microseconds(graph):
    """Replays a graph twice, and times the second. The first lines the ranks up."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    settle()
    torch.cuda._sleep(HEAD_START_CYCLES)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return greatest(1e3 * start.elapsed_time(end))


def play(window, type_name, size):
    ops, group = torch.ops.symm_mem, dist.group.WORLD.group_name
    data = window[:size].view(TYPES[type_name])
    output = torch.empty_like(data)
    expected = sum(input_of(rank, data) for rank in range(dist.get_world_size()))
    forms = {
        "one-shot": (lambda: ops.one_shot_all_reduce_out(data, "sum", group, output), output),
        "two-shot": (lambda: ops.two_shot_all_reduce_out(data, "sum", group, output), output),
        "two-shot in place": (lambda: ops.two_shot_all_reduce_(data, "sum", group), data),
    }
    calls, rounds = 10 if size >= 4 << 20 else 100, 3 if size > 16 << 20 else 5
    for name, (call, result) in forms.items():
        # Both two-shot forms overwrite their input, so only a first call can be checked.
        data.copy_(input_of(dist.get_rank(), data))
        output.fill_(-1)
        settle()
        call()
        wrong = int(greatest((result != expected).sum().item()))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        time_us = statistics.median(microseconds(graph) for _ in range(rounds)) / calls
        if dist.get_rank() == 0:
            case = {"op": "all_reduce", "type": type_name, "bytes": size}
            figures = {"time_us": round(time_us, 3), "blocks": 0, "wrong": wrong}
            print(json.dumps(case | {"entrant": f"PyTorch symmetric memory/{name}"} | figures), flush=True)


def run_rank(rank, ranks, folder, cases):
    signal.alarm(PATIENCE_S)
    torch.cuda.set_device(0)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    window = symmetric.empty(max(size for _, size in cases), dtype=torch.uint8, device="cuda:0")
    symmetric.rendezvous(window, dist.group.WORLD)
    for type_name, size in cases:
        signal.alarm(PATIENCE_S)
        play(window, type_name, size)
    settle()
    # Tearing down is not measured, and all work has ended.
    os._exit(0)


def main():
    words = [word.split(":") for word in sys.argv[3:]]
    if sys.argv[2:3] != ["processes"] or not words or any(word[0] != "all_reduce" for word in words):
        sys.exit(__doc__)
    ranks, cases = int(sys.argv[1]), [(type_name, int(size)) for _, type_name, size in words]
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (ranks, folder, cases), ranks)


if __name__ == "__main__":
    main()
