"""Data-parallel training on the backend `weftline`, which reaches the weights of one process.

Run it with `torchrun --nproc-per-node 2 ddp.py`. PyTorch finds the backend, so nothing of Weftline's is imported.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn


def train(model: nn.Module, inputs: torch.Tensor) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sin()).backward()  # type: ignore[no-untyped-call]
        optimiser.step()


dist.init_process_group("weftline")
rank, size, gpus = dist.get_rank(), dist.get_world_size(), torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")

torch.manual_seed(0)
batch = torch.randn(8 * size, 16).to(device)
alone = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(device)
shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
train(alone, batch)
train(shared, batch.chunk(size)[rank])

torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))
print(f"rank {rank} of {size} on {device} has the weights of one process")
dist.destroy_process_group()
