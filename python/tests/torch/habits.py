"""Common ways to train, each of which must give what it gives with Gloo. Usage: habits.py [cpu|cuda]"""

import contextlib
import copy

import torch
import torch.distributed as dist
from ranks import DEVICE, run
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

WIDTH = 16


class Model(nn.Module):
    """It has buffers, and a layer that a step may leave out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(4)], nn.BatchNorm1d(WIDTH))
        self.extra = nn.Linear(WIDTH, WIDTH)
        self.to(DEVICE, torch.float64)

    def forward(self, batch, is_whole=True):
        return self.layers(self.extra(batch) if is_whole else batch).sin().mean()


def batches(count=4):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randn(count, 5 + dist.get_rank(), WIDTH, dtype=torch.float64, generator=generator)


def train(model, data=None, optimizer=None, is_whole=lambda step: True, accumulates=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(batches() if data is None else data):
        is_local = accumulates and step % 2 == 0
        with model.no_sync() if is_local else contextlib.nullcontext():
            model(batch.to(DEVICE), is_whole(step)).backward()
        if not is_local:
            optimizer.step()
            optimizer.zero_grad()
    return [*model.parameters(), *model.buffers()]


def ddp(group, model=None, **options):
    return DistributedDataParallel(model or Model(), process_group=group, bucket_cap_mb=0.001, **options)


def unused_parameters(group):
    model = ddp(group, find_unused_parameters=True, gradient_as_bucket_view=True)
    return train(model, is_whole=lambda step: step > dist.get_rank())


def accumulation(group):
    return train(ddp(group), accumulates=True)


def static_graph(group):
    return train(ddp(group, static_graph=True), is_whole=lambda step: False)


def uneven_inputs(group):
    with (model := ddp(group)).join():
        return train(model, batches(2 + dist.get_rank()))


def compressed(group):
    (model := ddp(group)).register_comm_hook(group, default_hooks.fp16_compress_hook)
    return train(model)


def low_rank(group):
    # Gloo orders this hook's calls only if there is one bucket.
    model = DistributedDataParallel(Model(), process_group=group)
    model.register_comm_hook(powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return train(model)


def sharded_optimizer(group):
    model = ddp(group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1, momentum=0.9)
    result = train(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()
    return result


def forked_loaders(group):
    return train(ddp(group), DataLoader(batches(), None, num_workers=1, multiprocessing_context="fork"))


def own_group(backend):
    return dist.new_subgroups(1, backend=backend)[0]


def hybrid_sharding(group):
    groups, layout = [group, own_group(dist.get_backend(group))], [[rank] for rank in range(group.size())]
    mesh = DeviceMesh.from_group(groups, DEVICE.type, layout, mesh_dim_names=("replicas", "shards"))
    return [part.to_local() if isinstance(part, DTensor) else part for part in train(fully_shard(Model(), mesh=mesh))]


def distributed_tensors(group):
    mesh, mine = DeviceMesh.from_group(group, DEVICE.type), batches()[0, :5].to(DEVICE)
    starts = distribute_tensor(mine, mesh, [Shard(0)]), DTensor.from_local(mine, mesh, [Partial()], run_check=True)
    return [start.redistribute(mesh, [end]).to_local() + 0 for start in starts for end in (Shard(1), Replicate())]


def synchronised_norms(group):
    return train(ddp(group, nn.SyncBatchNorm.convert_sync_batchnorm(Model(), group)))


def first_fsdp(group):
    result = []
    hybrid = group, own_group(dist.get_backend(group))
    for strategy, groups in ((ShardingStrategy.FULL_SHARD, group), (ShardingStrategy.HYBRID_SHARD, hybrid)):
        model = FullyShardedDataParallel(Model(), groups, strategy, device_id=DEVICE, sync_module_states=True)
        train(model)
        result += copy.deepcopy(model.state_dict()).values()
    return result


def habits(rank, size):
    styles = [unused_parameters, accumulation, static_graph, uneven_inputs, compressed, low_rank, sharded_optimizer]
    styles += [forked_loaders, hybrid_sharding]
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    gloo = dist.new_group(backend="gloo")
    for style in styles + ([distributed_tensors] if DEVICE.type == "cpu" else [synchronised_norms, first_fsdp]):
        # A sum of two is the same in either order.
        torch.testing.assert_close(style(dist.group.WORLD), style(gloo), rtol=0, atol=1e-12)
        if rank == 0:
            print("ok", style.__name__, flush=True)


if __name__ == "__main__":
    run(habits, 2)
