"""A job for torchrun that imports only PyTorch, fails once, and in the end exits with work still queued."""

import os
import sys

import torch
import torch.distributed as dist

assert "weftline" not in sys.modules, "importing PyTorch must not load the package"
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo", "the package must not change other backends"

for life in range(2):
    # The second time, and after the restart, the store still has the keys of the group before.
    dist.destroy_process_group()
    dist.init_process_group("weftline")
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 2
    rank = dist.get_rank()
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise RuntimeError("the first attempt fails")
    dist.barrier()

never_matched = dist.irecv(torch.ones(1), 1 - rank)
work = dist.all_reduce(tensor, async_op=True)
if rank == 0:
    work.wait()
    print("the sum is", tensor.item())
