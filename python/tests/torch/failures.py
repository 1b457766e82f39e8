"""Lost, late and disagreeing ranks. Usage: failures.py [cpu|cuda]"""

import os
import signal
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import DEVICE, raises, run, same
from torch._C._distributed_c10d import WorkResult
from torch.nn.parallel import DistributedDataParallel

from weftline._errors import AbortedError, MismatchError, PeerLostError, TimedOutError

BRIEF = timedelta(seconds=0.3)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def a_lost_rank_is_named(rank, size):
    pair, others = dist.new_group([1, 2]), dist.new_group([0, 2])
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=others) if rank != 1 else None
    dist.barrier()
    if rank == 2:
        die()
    # In both groups the lost rank is rank 1.
    if rank == 0:
        with raises(RuntimeError, "rank 2"):
            model(torch.ones(2)).sum().backward()
    else:
        with raises(PeerLostError, "rank 2") as caught:
            dist.all_reduce(tensor := torch.ones(3), group=pair)
        assert caught.error.peer == 2 and tensor.isnan().all()
        work = dist.broadcast(tensor, 1, pair, async_op=True)
        with raises(RuntimeError, "rank 2"):
            work.get_future().wait()
        assert work.is_completed() and isinstance(work.exception(), PeerLostError)
        assert WorkResult(work.get_future_result().wait()) == WorkResult.COMM_ERROR
    for call in (dist.send, dist.recv):
        with raises(PeerLostError, "rank 2"):
            call(torch.ones(1), 2)
    with raises(PeerLostError, "rank 2"):
        dist.recv(torch.ones(1))


def late_and_disagreeing_ranks(rank, size):
    late, silent, confused, aborted = (dist.new_group([1, 2]) for _ in range(4))
    if rank == 1:
        work = dist.all_reduce(tensor := torch.ones(1), group=late, async_op=True)
        with raises(TimedOutError, "goes on"):
            work.wait(BRIEF)
        assert not work.is_completed()
    dist.barrier()
    if rank == 1:
        work.wait()
        same(tensor, [2])
        late.set_timeout(BRIEF)
        with raises(TimedOutError, "rank 2") as caught:
            dist.all_reduce(tensor, group=late)
        assert caught.error.peer == 2
        silent.set_timeout(BRIEF)
        for call in (dist.send, dist.recv):
            with raises(TimedOutError, "waited 0.3s for rank 2"):
                call(tensor, 2, silent)
        work = dist.all_reduce(tensor, group=aborted, async_op=True)
        dist.distributed_c10d._abort_process_group(aborted)
        with raises(AbortedError):
            work.wait()
    if rank == 2:
        dist.all_reduce(torch.ones(1), group=late)
    dist.barrier()
    if rank > 0:
        with raises(MismatchError, "rank 2"):
            dist.all_reduce(torch.ones(rank), group=confused)
    if rank == 2:
        with raises(PeerLostError, "rank 1"):
            dist.recv(torch.ones(1), 1, aborted)
        with raises(TimedOutError, "waited 0.3s for rank 1"):
            dist.new_group([1, 2], timeout=BRIEF, use_local_synchronization=True)
    dist.barrier()


def long_calls_that_disagree(rank, size):
    """Over TCP, these are divided into halves, of which one matches the other rank's call."""
    for counts in ((1 << 19, (1 << 19) + 1), (1 << 18, 1 << 19)):
        group = dist.new_group()
        for count in (counts[rank], 1):
            with raises(MismatchError):
                dist.all_reduce(torch.ones(count), group=group)
        dist.barrier()


def the_groups_timeout(rank, size):
    group = dist.new_group(timeout=timedelta(seconds=3))
    if rank == 0:
        with raises(TimedOutError, "waited 3s for rank 1"):
            dist.barrier(group)
    dist.barrier()


def ctrl_c_ends_a_wait(rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for call in (dist.all_reduce, lambda tensor, group: dist.recv(tensor, 1, group)):
        group = dist.new_group()
        if rank == 0:
            with raises(KeyboardInterrupt):
                threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
                call(torch.ones(1), group=group)
        dist.barrier()


def a_rank_that_ends_waits_for_a_late_peer_but_not_in_a_circle(rank, size):
    """Rank 0 ends with a call queued. Rank 1 comes to that call only after another, which needs rank 0."""
    from weftline.torch import _base, _exit

    def destroy_during(error):
        try:
            raise error
        except BaseException:
            dist.destroy_process_group(group)

    _base._GRACE = 0.2
    for ending in ("exception", "success", "exit"):
        group, idle = dist.new_group(), dist.new_group()
        dist.all_reduce(tensor := torch.ones(1, device=DEVICE), group=group)
        tensor.item()
        if rank == 0:
            dist.all_reduce(tensor, group=group, async_op=True)
            # A forked child of `multiprocessing` need not run its exit handlers.
            _exit.end_groups() if ending == "exit" else destroy_during(SystemExit(0 if ending == "success" else 1))
            continue
        if ending != "success":
            with raises(PeerLostError, "rank 0"):
                dist.recv(torch.ones(1), 0, group)
        if ending == "exit":
            with raises(PeerLostError, "rank 0"):
                dist.barrier(idle)
        if ending != "exception":
            time.sleep(3 * _base._GRACE)
            dist.all_reduce(tensor, group=group)
            same(tensor, [4])


def a_failed_call_holds_its_stream(rank, size):
    pair = dist.new_group([0, 2])
    if rank == 1:
        return
    tensor, weights = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    dist.all_reduce(tensor, group=pair)
    same(weights.add_(tensor), [2] * 4)
    if rank == 2:
        time.sleep(1)
        die()
    work = dist.all_reduce(tensor, group=pair, async_op=True)
    work.wait()
    weights.add_(tensor)
    updated = torch.cuda.current_stream().record_event()
    with raises(PeerLostError, "rank 2"):
        work.wait(timedelta(seconds=30))
    with raises(PeerLostError, "rank 2"):
        dist.all_reduce(tensor, group=pair)
    time.sleep(0.5)
    assert not updated.query(), "the weights were updated with the output of a failed call"
    dist.destroy_process_group(pair)
    assert tensor.isnan().all()


def an_unheeded_failure_is_no_result(rank, size, calls_again):
    os.environ["WEFTLINE_HOLD"] = "3"
    dist.all_reduce(tensor := torch.ones(1, device="cuda"))
    tensor.item()
    if rank == 1:
        time.sleep(1)
        die()
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    with raises(RuntimeError, "CUDA"):
        tensor.item()
    # Destroying the group raises only a failure that the program has not seen.
    for call in (work.wait, dist.barrier) if calls_again else (dist.destroy_process_group,):
        with raises(PeerLostError, "rank 1"):
            call()
    os._exit(0)


if __name__ == "__main__":
    run(a_rank_that_ends_waits_for_a_late_peer_but_not_in_a_circle, 2)
    if DEVICE.type == "cuda":
        run(a_failed_call_holds_its_stream, 3, killed=[2])
        for calls_again in (False, True):
            run(an_unheeded_failure_is_no_result, 2, calls_again, killed=[1])
    else:
        run(a_lost_rank_is_named, 3, killed=[2])
        run(late_and_disagreeing_ranks, 3)
        run(long_calls_that_disagree, 2)
        run(the_groups_timeout, 2)
        run(ctrl_c_ends_a_wait, 2)
