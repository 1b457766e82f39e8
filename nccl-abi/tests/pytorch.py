"""PyTorch on the preloaded libnccl. Every check prints a line, and the exit status is 0 if all pass.

    LD_PRELOAD=dist/lib/libnccl.so.2 torchrun --nproc-per-node 2 pytorch.py [CHECK...]

The check `time` prints the step time, and those that start with `kill` end the last rank. They run only when
named. With `--cpu` the checks that need no GPU run on Gloo, which tests this program and nothing of Weftline.
"""

import os
import signal
import statistics
import sys
import time
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_CPU = "--cpu" in sys.argv
DEVICE = torch.device("cpu" if ON_CPU else f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}")
WORDS, LENGTH, BATCH = 200, 32, 4


def transformer(width=64, depth=2):
    torch.manual_seed(1)
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(WORDS, width), *layers, nn.Linear(width, WORDS)).to(DEVICE)


def train(model, rows, steps=4):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        generator = torch.Generator().manual_seed(step)
        text = torch.randint(WORDS, (SIZE * BATCH, LENGTH + 1), generator=generator)[rows].to(DEVICE)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        optimiser.step()


def trains_like_one_process(model, whole):
    alone = transformer()
    train(alone, slice(None))
    train(model, slice(RANK, None, SIZE))
    for found, expected, first in zip(model.parameters(), alone.parameters(), transformer().parameters()):
        assert not torch.equal(expected, first)
        torch.testing.assert_close(whole(found), expected, rtol=1e-4, atol=1e-5)


def values(rank, count=1000):
    return torch.arange(count, device=DEVICE).float() % 251 * (rank + 1)


def total(count=1000):
    return sum(values(rank, count) for rank in range(SIZE))


def check_ddp():
    trains_like_one_process(nn.parallel.DistributedDataParallel(transformer()), lambda weights: weights)


def check_fsdp2():
    model, mesh = transformer(), init_device_mesh(DEVICE.type, (SIZE,))
    for module in [*model[1:-1], model]:
        fully_shard(module, mesh=mesh)
    trains_like_one_process(model, lambda weights: weights.full_tensor())


def check_coalesced_reduce_scatter():
    counts = [1, 700, 50_000]
    inputs = [values(RANK, SIZE * count) for count in counts]
    outputs = [torch.empty(count, device=DEVICE) for count in counts]
    with dist._coalescing_manager():
        for output, data in zip(outputs, inputs):
            dist.reduce_scatter_tensor(output, data)
    for output, count in zip(outputs, counts):
        assert torch.equal(output, total(SIZE * count).chunk(SIZE)[RANK])


def check_batched_messages():
    received, previous = torch.empty(1000, device=DEVICE), (RANK - 1) % SIZE
    batch = [dist.P2POp(dist.isend, values(RANK), (RANK + 1) % SIZE), dist.P2POp(dist.irecv, received, previous)]
    for request in dist.batch_isend_irecv(batch):
        request.wait()
    assert torch.equal(received, values(previous))


def check_all_to_all():
    output = torch.empty(SIZE * 300, device=DEVICE)
    dist.all_to_all_single(output, values(RANK, SIZE * 300))
    assert torch.equal(output, torch.cat([values(rank, SIZE * 300).chunk(SIZE)[RANK] for rank in range(SIZE)]))


def check_new_group_and_barrier():
    group, data = dist.new_group([0, SIZE - 1]), values(RANK)
    if RANK in (0, SIZE - 1):
        dist.all_reduce(data, group=group)
        assert torch.equal(data, values(0) + values(SIZE - 1))
    dist.barrier()


def check_nccl_leniency():
    """One rank alone makes an empty call, and then the ranks broadcast the same bytes as different types."""
    if RANK == 0:
        dist.all_reduce(torch.empty(0, device=DEVICE))
    data = values(RANK)
    dist.broadcast(data.view(torch.uint8) if RANK else data, 0)
    assert torch.equal(data, values(0))


def check_nccl_windows():
    backend = dist.group.WORLD._get_backend(DEVICE)
    # PyTorch offers NCCL's own allocator only on GPUs that have multicast.
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        data = torch.empty(1 << 20, device=DEVICE)
    backend.register_mem_pool(pool, symm=True)
    dist.all_reduce(data.copy_(values(RANK, 1 << 20)))
    assert torch.equal(data, total(1 << 20))
    backend.deregister_mem_pool(pool)


def check_graph():
    data, gathered, graph = values(RANK), torch.empty(SIZE * 1000, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_gather_into_tensor(gathered, data)
        dist.all_reduce(data)
    for factor in (1, 2, 3):
        data.copy_(values(RANK) * factor)
        graph.replay()
        assert torch.equal(data, total() * factor)
        assert torch.equal(gathered, torch.cat([values(rank) for rank in range(SIZE)]) * factor)


def check_time():
    model, seconds = nn.parallel.DistributedDataParallel(transformer(512, 6)), []
    for _ in range(8):
        start = time.perf_counter()
        train(model, slice(RANK, None, SIZE), 10)
        dist.barrier()
        seconds.append((time.perf_counter() - start) / 10)
    return f"{statistics.median(seconds[1:]) * 1e3:.2f} ms a step"


def kill_last_rank():
    dist.barrier()
    torch.cuda.synchronize()
    if RANK == SIZE - 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)


def assert_held(tensor):
    """The stream stays held after a failed call, and the call's output is NaN once an abort has released it."""
    ended = torch.cuda.Event()
    ended.record()
    time.sleep(4)
    assert not ended.query(), "the stream has gone on"
    # The group is kept: deleting it would wait for PyTorch's watchdog, which sleeps for a minute after an error.
    dist.group.WORLD._get_backend(DEVICE).abort()
    assert tensor.cpu().isnan().all(), "the output passes for a result"


def check_kill():
    """This and the next two need torchrun's --monitor-interval to be some seconds."""
    kill_last_rank()
    tensor = torch.ones(1 << 20, device=DEVICE)
    dist.all_reduce(tensor)
    assert_held(tensor)


def failed_replay():
    """Replays an all-reduce while a rank is killed, and returns its output and the graph, which must outlive it."""
    tensor = torch.ones(1000, device=DEVICE)
    graph = captured_all_reduce(tensor)
    kill_last_rank()
    graph.replay()
    return tensor, graph


def check_kill_graph():
    tensor, _graph = failed_replay()
    assert_held(tensor)


def check_kill_unheeded():
    """A program that just reads its result gets an exception. It needs a WEFTLINE_HOLD of some seconds."""
    tensor, _graph = failed_replay()
    try:
        found = tensor.cpu()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    raise AssertionError(f"the program went on with {found[0]}")


def captured_all_reduce(tensor):
    graph = torch.cuda.CUDAGraph()
    dist.all_reduce(torch.zeros_like(tensor))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    return graph


def check_graph_order():
    """An eager call and a replay on two streams, of which each rank delays another."""
    eager, replayed = torch.empty(1000, device=DEVICE), torch.empty(1000, device=DEVICE)
    graph, streams = captured_all_reduce(replayed), [torch.cuda.Stream(), torch.cuda.Stream()]
    calls = [lambda: dist.all_reduce(eager), graph.replay]
    for order in ([0, 1], [1, 0]):
        eager.fill_(1)
        replayed.fill_(100)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[RANK % 2]):
            torch.cuda._sleep(400_000_000)
        for index in order:
            with torch.cuda.stream(streams[index]):
                calls[index]()
        torch.cuda.synchronize()
        assert (eager == SIZE).all() and (replayed == 100 * SIZE).all(), (eager[0], replayed[0])


def main():
    checks = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
    left_out = ("time", "kill", "graph", "nccl") if ON_CPU else ("time", "kill")
    usual = [name for name in checks if not name.startswith(left_out)]
    if ON_CPU:
        dist.init_process_group("gloo")
    else:
        torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl", device_id=DEVICE)
    failures = 0
    for name in [name for name in sys.argv[1:] if name != "--cpu"] or usual:
        try:
            verdict = f"ok {checks[name]() or ''}"
        except Exception:  # noqa: BLE001
            verdict, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        if RANK == 0 or not verdict.startswith("ok"):
            print(f"rank {RANK} of {SIZE}: {name} ... {verdict}", flush=True)
    # There is no destroy_process_group: exit must be clean without it.
    sys.exit(1 if failures else 0)


main()
