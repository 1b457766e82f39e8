"""Trains in each parallel style, and compares the weights with those of one process.

    python training.py [--backend weftline|nccl] [--device cpu|cuda] [--ranks N] [STYLE...]

All ranks share the first GPU. For `nccl`, preload Weftline's libnccl.
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import DEVICE, run
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, WIDTH = 4, 24, 48


def new_model(blocks):
    """Doubles, so that the order of a sum hardly shows and a wrong gradient does."""
    torch.manual_seed(1)
    layers = [nn.Sequential(nn.Linear(WIDTH, 120), nn.Tanh(), nn.Linear(120, WIDTH)) for _ in range(blocks)]
    return nn.Sequential(*layers).to(DEVICE, torch.float64)


def train(model, share=lambda batch: batch, backward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(STEPS):
        batch = torch.randn(2, BATCH, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        inputs, targets = (share(half).to(DEVICE) for half in batch)
        optimizer.zero_grad()
        backward(inputs, targets) if backward else mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def compare(model, expected):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        whole = ours.full_tensor() if isinstance(ours, DTensor) else ours
        torch.testing.assert_close(whole, theirs, rtol=0, atol=1e-12)


def ddp(rank, size, expected):
    for options, hook in (({}, None), ({"find_unused_parameters": True}, default_hooks.allreduce_hook)):
        model = new_model(size)
        # DDP must bring all ranks to rank 0's weights.
        model[0][0].bias.data += rank
        model = DistributedDataParallel(model, bucket_cap_mb=0.04, **options)
        if hook:
            model.register_comm_hook(None, hook)
        compare(train(model, lambda batch: batch.chunk(size)[rank]), expected)


def sharded(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp2(rank, size, expected):
    model = sharded(new_model(size), init_device_mesh(DEVICE.type, (size,)))
    compare(train(model, lambda batch: batch.chunk(size)[rank]), expected)


def tensor_parallel(rank, size, expected):
    """With an even number of ranks above 2, this is FSDP2 over tensor-parallel pairs."""
    replicas = size // 2 if size % 2 == 0 else 1
    mesh = init_device_mesh(DEVICE.type, (replicas, size // replicas), mesh_dim_names=("data", "tensor"))
    model = new_model(size)
    for block in model:
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model = sharded(model, mesh["data"]) if replicas > 1 else model
    compare(train(model, lambda batch: batch.chunk(replicas)[mesh["data"].get_local_rank()]), expected)


def pipeline(rank, size, expected):
    block = new_model(size)[rank]
    schedule = Schedule1F1B(PipelineStage(block, rank, size, DEVICE), n_microbatches=6, loss_fn=mse_loss)

    def backward(inputs, targets):
        schedule.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None)

    compare(train(block, backward=backward), expected[rank])


def checkpoints(rank, size, expected):
    mesh, folder = init_device_mesh(DEVICE.type, (size,)), os.environ["JOB_FOLDER"]
    state = sharded(copy.deepcopy(expected), mesh).state_dict()
    checkpoint.save(state, checkpoint_id=f"{folder}/blocking")
    group = dist.new_group(backend="gloo" if dist.get_backend() == "nccl" else None)
    saving = checkpoint.async_save(state, checkpoint_id=f"{folder}/background", process_group=group)
    fsdp2(rank, size, expected)
    saving.result()
    for name, model in (("blocking", sharded(new_model(size), mesh)), ("background", new_model(size))):
        checkpoint.load(state := model.state_dict(), checkpoint_id=f"{folder}/{name}")
        model.load_state_dict(state)
        compare(model, expected)


def compiled(rank, size, expected):
    model = torch.compile(DistributedDataParallel(new_model(size)), backend="aot_eager")
    compare(train(model, lambda batch: batch.chunk(size)[rank]), expected)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(tensor):
        dist.all_reduce(tensor := tensor * 2)
        return tensor

    assert doubled_sum(torch.ones(1, device=DEVICE)).item() == 2 * size


STYLES = {style.__name__: style for style in (ddp, fsdp2, tensor_parallel, pipeline, checkpoints, compiled)}


def training(rank, size, styles):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
        torch.cuda.init()
    expected = train(new_model(size))
    for style in styles:
        STYLES[style](rank, size, expected)
        if rank == 0:
            print(f"ok {style}: the weights are those of one process, with {dist.get_backend()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--backend", default="weftline")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", default=2, type=int, choices=[2, 3, 4, 6])
    parser.add_argument("styles", nargs="*", metavar="STYLE", help=f"any of {', '.join(STYLES)}; all by default")
    options = parser.parse_args()
    run(training, options.ranks, options.styles or [*STYLES], backend=options.backend)
