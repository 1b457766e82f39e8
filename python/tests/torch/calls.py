"""Every call of the backend, against what one process computes. Usage: calls.py [cpu|cuda]"""

import functools
import multiprocessing
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import DEVICE, raises, run, same
from torch.distributed import ReduceOp
from torch.fx.experimental.proxy_tensor import make_fx

INTEGERS = [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
ORDERED = [
    (ReduceOp.SUM, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
]
BITWISE = [(ReduceOp.BAND, torch.bitwise_and), (ReduceOp.BOR, torch.bitwise_or), (ReduceOp.BXOR, torch.bitwise_xor)]


def data(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every result is exact. `int16` gets large ones, whose sums wrap."""
    generator = torch.Generator().manual_seed(rank)
    values = torch.randint(0, {torch.bool: 2, torch.int16: 30000}.get(dtype, 6), shape, generator=generator)
    return (values * (1 - 2j) if dtype.is_complex else values).to(DEVICE, dtype)


def empty(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def total(size, *shape):
    return sum(data(rank, *shape) for rank in range(size))


def strided(tensor):
    """The same values, with gaps between them."""
    return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)


def reductions(rank, size):
    for dtype in INTEGERS + FLOATS + COMPLEX:
        for op, fold in ORDERED[:1] if dtype in COMPLEX else ORDERED + BITWISE * (dtype in INTEGERS):
            expected = functools.reduce(fold, (data(other, size, 5, dtype=dtype) for other in range(size)))
            for layout in (torch.clone, strided):
                mine = data(rank, size, 5, dtype=dtype)
                dist.all_reduce(tensor := layout(mine), op)
                same(tensor, expected)
                dist.reduce(tensor := layout(mine), 1, op)
                same(tensor, expected if rank == 1 else mine)
                dist.reduce_scatter_tensor(part := layout(empty(5, dtype=dtype)), layout(mine.view(-1)), op)
                same(part, expected[rank])
    dist.all_reduce(tensor := data(rank, 7) * size, ReduceOp.AVG)
    same(tensor, total(size, 7))
    for factor in (rank + 0.5, torch.tensor([rank + 0.5], device=DEVICE)):
        dist.all_reduce(tensor := data(rank, 7), dist._make_nccl_premul_sum(factor))
        same(tensor, sum(data(other, 7) * (other + 0.5) for other in range(size)))
    dist.all_reduce(tensor := data(rank, dtype=torch.bfloat16), dist._make_nccl_premul_sum(empty(1) + 2))
    same(tensor, total(size) * 2)
    dist.reduce_scatter(part := empty(rank), [data(rank, count) for count in range(size)])
    same(part, total(size, rank))
    for shape in ((), (0,), (1 << 19,), (1000003,)):
        dist.all_reduce(tensor := data(rank, *shape))
        same(tensor, total(size, *shape))
    dist.all_reduce(tensor := (data(rank, 6, 2) * rank).to_sparse(1))
    same(tensor.to_dense(), sum(data(other, 6, 2) * other for other in range(size)))
    assert not tensor._values().is_inference()
    dist.all_reduce(tensor := torch._neg_view(data(rank, 4)))
    same(tensor.resolve_neg(), -total(size, 4))
    dist.all_reduce(parameter := torch.nn.Parameter(strided(data(rank, 4))))
    same(parameter.detach(), total(size, 4))
    with torch.inference_mode():
        dist.all_reduce(tensor := strided(data(rank, 4)), async_op=True).wait(timedelta(seconds=60))
    same(tensor, total(size, 4))


def movement(rank, size):
    everyone = range(size)
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        for layout in (torch.clone, strided):

            def own(other, *shape):
                return layout(data(other, *shape, dtype=dtype))

            def room(*shape):
                return layout(empty(*shape, dtype=dtype))

            dist.broadcast(tensor := own(rank, 3, 3), 1)
            same(tensor, own(1, 3, 3))
            dist.all_gather_into_tensor(whole := room(size * 3), own(rank, 3))
            same(whole, torch.cat([own(other, 3) for other in everyone]))
            dist.all_gather(parts := [room(other, 2) for other in everyone], own(rank, rank, 2))
            same(torch.cat(parts), torch.cat([own(other, other, 2) for other in everyone]))
            dist.gather(own(rank, 3), parts := [room(3) for _ in everyone] if rank == 1 else None, 1)
            for other, part in enumerate(parts or []):
                same(part, own(other, 3))
            dist.scatter(part := room(3), [own(other, 3) for other in everyone] if rank == 1 else None, 1)
            same(part, own(rank, 3))
            dist.all_to_all_single(whole := room(size, 2), own(rank, size, 2))
            same(whole, torch.stack([own(other, size, 2)[rank] for other in everyone]))
            # Each rank sends rank `r` as many rows as `r` says.
            inputs = [own(rank * size + other, other, 2) for other in everyone]
            expected = torch.cat([own(other * size + rank, rank, 2) for other in everyone])
            dist.all_to_all(parts := [room(rank, 2) for _ in everyone], inputs)
            same(torch.cat(parts), expected)
            dist.all_to_all_single(whole := room(rank * size, 2), torch.cat(inputs), [rank] * size, [*everyone])
            same(whole, expected)
    whole = empty(size, 3)
    dist.all_gather_into_tensor(whole.view(-1), whole[rank].copy_(data(rank, 3)))
    same(whole, torch.stack([data(other, 3) for other in everyone]))
    # These overlap as an in-place call does on rank 0 alone.
    dist.all_gather_into_tensor(whole.view(-1), whole[0].copy_(data(rank, 3)))
    same(whole, torch.stack([data(other, 3) for other in everyone]))
    dist.reduce_scatter_tensor(whole[0], whole.copy_(data(rank, size, 3)).view(-1))
    same(whole[0], total(size, size, 3)[rank])
    line = empty(size + 1) + rank
    dist.all_to_all_single(line[1:], line[:-1])
    same(line[1:], [*everyone])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        dist.scatter(part := empty(1, dtype=torch.float16), [part + 1 for _ in everyone] if rank == 0 else None, 0)
    same(part, [1])
    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * other} for other in everyone]
    dist.broadcast_object_list(objects := [rank, "a"], 1)
    assert objects == [1, "a"]
    dist.scatter_object_list(objects := [None], [(other,) for other in everyone], 0)
    assert objects == [(rank,)]
    dist.gather_object(rank, objects := [None] * size if rank == 0 else None, 0)
    assert objects == ([*everyone] if rank == 0 else None)


def asynchronous(rank, size):
    tensors = [data(rank, count) for count in (1 << 19, 3, 100)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    if DEVICE.type == "cpu":
        assert works[1].get_future_result().wait() == 0 and works[1].is_completed()
    dist.all_reduce(last := data(rank, 9))
    same(last, total(size, 9))
    same(doubled.wait(), total(size, 1 << 19) * 2)
    for work, tensor in zip(works, tensors):
        assert work.wait(timedelta(seconds=60)) and work.is_completed() and work.result()[0] is tensor
        same(tensor, total(size, len(tensor)))

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    same(dist.all_reduce(data(rank, 4), async_op=True).get_future().then(again).wait(), total(size, 4) * size)

    world = dist.group.WORLD
    world.allreduce(tensor := data(rank, 4)).wait()
    same(tensor, total(size, 4))
    world.broadcast(tensor := data(rank, 4), 1).wait()
    same(tensor, data(1, 4))
    world.barrier().wait()
    same(functional.all_reduce(data(rank, 4), "sum", world) + 0, total(size, 4))
    same(functional.reduce_scatter_tensor(data(rank, size), "sum", 0, world) + 0, total(size, size)[rank : rank + 1])
    dist.all_reduce(wrapped := functional.all_gather_tensor(data(rank, 1), 0, world))
    same(wrapped + 0, torch.cat([data(other, 1) for other in range(size)]) * size)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := data(rank, 1 << 18), async_op=True)
        same(functional.wait_tensor(tensor), total(size, 1 << 18))
    same(functional.all_to_all_single(empty(size) + rank, None, None, world) + 0, [*range(size)])


def a_wait_needs_no_later_call(rank, size):
    for _ in range(3):
        # The pauses let rank 0 wait for its second call while the group's thread is in the first.
        time.sleep(0.05 * (rank > 0))
        works = [dist.all_reduce(empty(1), async_op=True) for _ in range(3 if rank == 0 else 2)]
        time.sleep(0.01)
        works[1].wait()
        if rank == 0:
            dist.send(empty(1), 1)
        if rank == 1:
            dist.recv(empty(1), 0)
        (works[2] if rank == 0 else dist.all_reduce(empty(1), async_op=True)).wait()


def callbacks_keep_their_place(rank, size):
    """Rank 0 adds its callback to a complete future. The others add theirs first, and queue another call."""
    for is_async in (False, True):
        inner, later = empty(1) + 1, empty(1) + 10

        def callback(_):
            work = dist.all_reduce(inner, async_op=is_async)
            return work and work.get_future().wait()

        time.sleep(0.05 * (rank == 0))
        first = dist.all_reduce(empty(1), async_op=True)
        if rank == 0:
            first.wait()
        future = first.get_future().then(callback)
        dist.all_reduce(later, async_op=True).wait()
        future.wait()
        same(torch.cat([inner, later]), [size, 10 * size])


def coalescing(rank, size):
    for device in (None, DEVICE):
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for tensor in (tensors := [data(rank, 5), strided(data(rank, 70000))]):
                dist.all_reduce(tensor)
        manager.wait()
        for tensor in tensors:
            same(tensor, total(size, len(tensor)))
        with dist._coalescing_manager(device=device):
            for whole in (wholes := [empty(size), empty(size * 9)]):
                dist.all_gather_into_tensor(whole, data(rank, len(whole) // size))
        same(wholes[1], torch.cat([data(other, 9) for other in range(size)]))
        with dist._coalescing_manager(device=device):
            for part in (parts := [empty(1), empty(9)]):
                dist.reduce_scatter_tensor(part, data(rank, len(part) * size))
        same(parts[1], total(size, 9 * size).view(size, 9)[rank])
    with dist._coalescing_manager(device=DEVICE):
        dist.broadcast(tensor := data(rank, 3), 1)
    same(tensor, data(1, 3))
    dist.all_gather_coalesced(rows := [[empty(1), empty(2)] for _ in range(size)], [data(rank, 1), data(rank, 2)])
    same(rows[1][1], data(1, 2))
    after, before, count = (rank + 1) % size, (rank - 1) % size, 10 << 20
    for tensor in (data(rank, count), strided(data(rank, 3))):
        received = torch.zeros_like(tensor)
        operations = [dist.P2POp(dist.isend, tensor, after), dist.P2POp(dist.irecv, received, before)]
        works = dist.batch_isend_irecv(operations)
        assert len(works) == 2 or DEVICE.type == "cuda"
        for work in works:
            work.wait()
        same(received, data(before, len(tensor)))


def first_call_is_a_send(rank, size, make=dist.new_group):
    group = make()
    if rank == 2:
        dist.send(data(2, 5), 1, group)
    if rank == 1:
        dist.recv(tensor := empty(5), 2, group)
        same(tensor, data(2, 5))
    dist.barrier(group)
    dist.destroy_process_group(group)


def gloo_rules_for_sends(rank, size):
    after, before, count = (rank + 1) % size, (rank - 1) % size, 10 << 20
    sends = [dist.isend(data(rank + tag, count >> 4 * tag), after, tag=tag) for tag in range(3)]
    dist.barrier()
    for tag in (2, 0, 1):
        dist.recv(tensor := strided(empty(count >> 4 * tag)), before, tag=tag)
        same(tensor, data(before + tag, len(tensor)))
    for work in sends:
        work.wait()
    if rank == 0:
        got = {other: [] for other in range(1, size)}
        for _ in range(2 * len(got)):
            got[dist.recv(tensor := empty(1), tag=7)].append(tensor.item())
        assert got == {other: [other, other + 10] for other in got}
        with raises(RuntimeError, "rank 1 sent 8 bytes with tag 0, but rank 0 receives 4"):
            dist.recv(empty(1), 1)
        dist.recv_object_list(objects := [None], 1)
        assert objects == ["still in step"]
    else:
        for value in (rank, rank + 10):
            dist.send(empty(1) + value, 0, tag=7)
        if rank == 1:
            dist.send(empty(2), 0)
            dist.send_object_list(["still in step"], 0)
    dist.group.WORLD.send([data(5, 2)], rank, 1).wait()
    dist.group.WORLD.recv([tensor := empty(2)], rank, 1).wait()
    same(tensor, data(5, 2))


def a_silent_peer_keeps_no_tensors(rank, size):
    references = []
    for sender in [2] + [1] * 20:
        if rank == sender:
            dist.send(empty(1), 0)
        if rank == 0:
            assert dist.recv(tensor := empty(1), sender if sender == 2 else None) == sender
            references.append(weakref.ref(tensor))
    assert sum(reference() is not None for reference in references) <= 3
    dist.barrier()


def groups(rank, size):
    # Older releases split only a group that is bound to a GPU.
    if dist.group.WORLD.bound_device_id or torch.__version__ >= "2.16":
        group = dist.split_group(split_ranks=[[0, 2], [1]])
    else:
        group = dist.group.WORLD.split_group([1] if rank == 1 else [0, 2])
    group.allreduce([tensor := data(rank, 3)]).wait()
    same(tensor, data(1, 3) if rank == 1 else data(0, 3) + data(2, 3))
    group.shutdown()
    if torch.__version__ >= "2.16":
        dist.monitored_barrier()
    mixed = dist.new_group(backend="cpu:gloo,cuda:weftline")
    dist.all_reduce(tensor := data(rank, 3), group=mixed)
    same(tensor, total(size, 3))
    # This comes last, since PyTorch 2.16 then gives later groups different names on different ranks.
    if rank > 0:
        group = dist.new_group([1, 2], use_local_synchronization=True)
        dist.broadcast(tensor := data(rank, 3), 2, group)
        same(tensor, data(2, 3))
        assert dist.get_backend(group) == group.name() == "weftline"
        dist.destroy_process_group(group)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def refusals(rank, size):
    from weftline._errors import InvalidArgumentError

    other = (rank + 1) % size
    for call in (dist.all_reduce, lambda x: dist.broadcast(x, other), lambda x: dist.irecv(x, other)):
        with raises(InvalidArgumentError, "expanded"):
            call(empty(1).expand(4))
        for tensor in (empty(64)[32:], empty(64)[::2]):
            with raises(InvalidArgumentError, "freed"):
                call(freed(tensor))
    # A rank that only reads its tensor may give an expanded one.
    dist.broadcast(tensor := data(0, 1).expand(4) if rank == 0 else empty(4), 0)
    same(tensor, data(0, 1).expand(4))
    dist.reduce(tensor := data(rank, 1).repeat(4) if rank == 0 else data(rank, 1).expand(4), 0)
    same(tensor, (total(size, 1) if rank == 0 else data(rank, 1)).expand(4))
    for text, call in {
        "BAND does not apply to torch.float32": lambda: dist.all_reduce(empty(1), ReduceOp.BAND, async_op=True),
        "AVG does not apply to torch.bool": lambda: dist.all_reduce(empty(1, dtype=torch.bool), ReduceOp.AVG),
        "parts of 2 each": lambda: dist.all_gather_into_tensor(empty(5), empty(2)),
        "one dtype": lambda: dist.reduce_scatter_tensor(empty(1), empty(size, dtype=torch.int32)),
        "the list has 1 tensors": lambda: dist.all_gather([empty(1)], empty(1)),
        "do not divide": lambda: dist.all_to_all_single(empty(size), empty(size), [2] * size, [1] * size),
        "takes dense tensors": lambda: dist.broadcast(empty(2).to_sparse(), 0),
        "not those on meta": lambda: dist.all_reduce(torch.empty(1, device="meta")),
        "no rank 9": lambda: dist.broadcast(empty(1), group_src=9),
    }.items():
        with raises(InvalidArgumentError, text):
            call()
    dist.all_reduce(tensor := data(rank, 2))
    same(tensor, total(size, 2))


def no_trace_lacks_a_call(rank, size):
    def in_place(tensor):
        dist.all_reduce(tensor := tensor.clone())
        return tensor

    def beside_other_calls(tensor):
        dist.barrier()
        with ThreadPoolExecutor() as pool:
            same_on_thread = pool.submit(lambda: same(in_place(data(rank, 2)), total(size, 2)))
        same_on_thread.result()
        return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 0

    for before_dispatch in (False, True):
        trace = functools.partial(make_fx, pre_dispatch=before_dispatch)
        with raises(RuntimeError, "cannot record"):
            trace(in_place)(data(rank, 2))
        same(trace(beside_other_calls)(empty(2))(data(rank, 2)), total(size, 2))
    # PyTorch 2.16 no longer has it.
    if hasattr(torch.jit, "trace"):
        with raises(RuntimeError, "cannot record"):
            torch.jit.trace(in_place, data(rank, 2))


def a_forked_child_leaves_the_group_alone(rank, size):
    def child():
        for call in (dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0), lambda tensor: dist.isend(tensor, 1)):
            with raises(RuntimeError, "forked child"):
                call(empty(1))
        dist.group.WORLD.abort()
        dist.destroy_process_group()

    if rank == 0:
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        assert process.exitcode == 0
    dist.all_reduce(tensor := data(rank, 2))
    same(tensor, total(size, 2))


def streams_and_graphs(rank, size):
    # The input is ready only after a long kernel, and is dropped while its call is queued.
    with torch.cuda.stream(torch.cuda.Stream()):
        mine, whole = data(rank, 1 << 20), empty(size << 20)
        torch.cuda._sleep(100_000_000)
        work = dist.all_gather_into_tensor(whole, mine + 1, async_op=True)
        litter = [torch.full_like(mine, -1) for _ in range(4)]
        work.wait()
        same(whole, torch.cat([data(other, 1 << 20) + 1 for other in range(size)]))
        torch.cuda._sleep(100_000_000)
        # The factor is dropped too, and the call in front of its own keeps it from being read at once.
        dist.all_reduce(whole, async_op=True)
        work = dist.all_reduce(part := empty(1) + 1, dist._make_nccl_premul_sum(empty(1) + 2), async_op=True)
        litter = [torch.full_like(part, -1) for _ in range(16)]
        work.wait()
        same(part, [2 * size])
    del litter
    first, second, graph = empty(1000), empty(1000), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(first)
        dist.all_reduce(second, async_op=True).wait()
        result = first + second
    for replay in range(3):
        first.copy_(data(rank, 1000))
        second.fill_(replay)
        graph.replay()
        same(result, total(size, 1000) + replay * size)


def calls(rank, size):
    checks = [first_call_is_a_send, reductions, movement, asynchronous, coalescing, groups, refusals]
    on_cpu = [
        gloo_rules_for_sends,
        a_silent_peer_keeps_no_tensors,
        a_wait_needs_no_later_call,
        callbacks_keep_their_place,
        a_forked_child_leaves_the_group_alone,
        no_trace_lacks_a_call,
    ]
    for check in checks + (on_cpu if DEVICE.type == "cpu" else [streams_and_graphs]):
        check(rank, size)
        if rank == 0:
            print("ok", check.__name__, flush=True)


def bound_to_a_device(rank, size):
    first_call_is_a_send(rank, size, lambda: dist.split_group(split_ranks=[[*range(size)]]))
    for check in (first_call_is_a_send, groups):
        check(rank, size)


if __name__ == "__main__":
    run(calls, 3)
    if DEVICE.type == "cuda":
        run(bound_to_a_device, 3, device_id=DEVICE)
