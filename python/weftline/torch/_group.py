"""The calls of a process group, under the names that PyTorch's releases give them."""

# PyTorch's stubs give these methods overloads and option types that differ from release to release.
# mypy: disable-error-code="override, assignment"

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from weftline.torch import _plans as plans
from weftline.torch._arguments import (
    bytes_per_rank,
    dense,
    device_of,
    one,
    only,
    per_rank,
    require,
    same_dtype,
    stored,
    unexpanded,
    untraced,
    whole_and_part,
)
from weftline.torch._base import CPU, GroupBase
from weftline.torch._eager import never_compiled
from weftline.torch._reductions import OPERATORS, TYPES, Reduction, sparse_sum
from weftline.torch._work import Done, seconds

Tensors = Sequence[Tensor]


def _op(opts: Any) -> Any:
    return (dist.AllreduceOptions() if opts is None else opts).reduceOp


@never_compiled
class ProcessGroupWeftline(GroupBase):
    """The group that `init_process_group("weftline")` and `new_group` make."""

    def allreduce(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Any:
        if type(opts) is not dist.AllreduceOptions and (opts is not None or named or isinstance(tensors, Tensor)):
            return self._short_form("allreduce", tensors, opts, *more, **named)
        tensor = only(tensors)
        if opts is not None and self._all_reduce_directly(tensor, opts):
            return Done(tensors)
        if tensor.is_sparse:
            require(OPERATORS.get(_op(opts).op) == "sum", "sparse tensors can only be summed")
            return self._submit(sparse_sum(tensor, self._size), [tensor], [], opts)
        tensor = dense(tensor)
        return self._submit(self._reduction(opts, tensor).all_reduce(tensor), [tensor], [], opts)

    def _all_reduce_directly(self, tensor: Tensor, opts: Any) -> bool:
        """Runs a blocking all-reduce on the CPU that needs no plan. A short one takes less time than a plan."""
        if opts.asyncOp or type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
            return False
        data_type, operator = TYPES.get(tensor.dtype), OPERATORS.get(opts.reduceOp.op)
        if data_type is None or operator is None or not plans.is_plain(tensor):
            return False
        self._rendezvous.check_process()
        untraced()
        side, timeout = (stored(tensor).data_ptr(), tensor.numel()), seconds(opts.timeout) or self._timeout
        self._lane.drain()
        with self._lane.turn:
            self._cpu.issue([("all_reduce", data_type, operator, side, side, 0, None)], 0, timeout)
        return True

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Done:
        tensors = [dense(tensor) for tensor in tensors]
        parts = [self._reduction(opts, tensor).all_reduce(tensor) for tensor in tensors]
        return self._submit(plans.together(parts), tensors, [], opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Done:
        tensor, root = one(tensors), self._root(opts)
        plan = self._reduction(opts, tensor).reduce(tensor, root)
        return self._submit(plan, [tensor], [], opts, writes=root == self._rank)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Done:
        output = one(outputs)
        parts = per_rank(only(inputs), self._size, output, [self._rank])
        return self._submit(self._reduction(opts, output).reduce_scatter(output, parts), [output], parts, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Done:
        inputs, outputs = self._wholes_and_parts(inputs, outputs)
        parts = [self._reduction(opts, output).reduce_scatter_single(output, i) for output, i in zip(outputs, inputs)]
        return self._submit(plans.together(parts), outputs, inputs, opts)

    def broadcast(self, tensors: Any, opts: Any = None, *more: Any, **named: Any) -> Any:
        if isinstance(tensors, Tensor):
            return self._short_form("broadcast", tensors, opts, *more, **named)
        tensor, root = one(tensors), self._root(opts)
        plan = plans.broadcast(tensor, root, root == self._rank)
        return self._submit(plan, [tensor], [], opts, writes=root != self._rank)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> Any:
        if isinstance(inputs, Tensor):
            return self._short_form("allgather", outputs, inputs, opts, **named)
        input = one(inputs)
        parts = per_rank(only(outputs), self._size, input, [self._rank])
        return self._submit(plans.all_gather(parts, input), parts, [input], opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Done:
        """`outputs` has a list for each rank, with a tensor for each input."""
        require(all(len(row) == len(inputs) for row in outputs), "each list must have a tensor for each input")
        inputs = [dense(input) for input in inputs]
        columns = [per_rank([row[i] for row in outputs], self._size, x, [self._rank]) for i, x in enumerate(inputs)]
        plan = plans.together([plans.all_gather(column, input) for column, input in zip(columns, inputs)])
        return self._submit(plan, [output for row in outputs for output in row], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Done:
        outputs, inputs = self._wholes_and_parts(outputs, inputs)
        parts = [plans.all_gather_single(output, input, self._rank) for output, input in zip(outputs, inputs)]
        return self._submit(plans.together(parts), outputs, inputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Done:
        input, root = one(inputs), self._root(opts)
        parts = per_rank(only(outputs), self._size, input, range(self._size)) if root == self._rank else []
        return self._submit(plans.gather(parts, input, root), parts, [input], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Done:
        input, root = dense(input), self._root(opts)
        outputs = self._wholes_and_parts([output], [input])[0] if root == self._rank else []
        return self._submit(plans.gather(outputs, input, root), outputs, [input], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Done:
        output, root = one(outputs), self._root(opts)
        parts = per_rank(only(inputs), self._size, output, range(self._size)) if root == self._rank else []
        return self._submit(plans.scatter(output, parts, root), [output], parts, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Done:
        require(inputs, "the list of inputs is empty")
        outputs, inputs = (per_rank(tensors, self._size, inputs[0], []) for tensors in (outputs, inputs))
        return self._submit(plans.all_to_all(outputs, inputs), outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Done:
        output, input = dense(output), dense(input)
        same_dtype(output, input)
        counts = bytes_per_rank(input, input_rows, self._size) + bytes_per_rank(output, output_rows, self._size)
        plan = plans.all_to_all_single(output, input, counts if input_rows or output_rows else None)
        return self._submit(plan, [output], [input], opts)

    # The names before PyTorch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Done:
        if opts is None or isinstance(opts, timedelta):
            timeout, opts = opts or timeout, dist.BarrierOptions()
            opts.timeout = timeout or opts.timeout
        self._rendezvous.check_process()
        self._cuda.synchronize()
        return self._submit(plans.barrier(), [], [], opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names a rank that is late, so this one is no different."""
        self.barrier(timeout=timeout).wait()

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Done:
        return self._transfer(tensors, peer, tag, is_send=True)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Done:
        return self._transfer(tensors, peer, tag, is_send=False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Done:
        self._rendezvous.check_process()
        untraced()
        tensor = one(tensors)
        unexpanded([tensor])
        require(device_of([tensor]) == CPU, "only a CPU tensor can be received from any source; name the rank")
        return self._mailbox.receive(tensor, None, tag)

    recvAnysource = recv_anysource

    def _transfer(self, tensors: Tensors, peer: int, tag: int, is_send: bool) -> Done:
        self._rendezvous.check_process()
        untraced()
        self._notice_batch()
        batch = self._local.batch
        try:
            tensor = one(tensors)
            device = device_of([tensor])
            outputs, inputs = ([], [tensor]) if is_send else ([tensor], [])
            unexpanded(outputs)
            require(0 <= peer < self._size, f"the group has no rank {peer}")
            if device == CPU:
                work = (self._mailbox.send if is_send else self._mailbox.receive)(tensor, peer, tag)
                if batch is not None:
                    batch.transfers.append(work)
                    self._count_in(batch)
                return work
        except BaseException:
            # The exception ends the caller's batch too.
            self._local.batch = None
            raise
        make = plans.send if is_send else plans.receive
        # As with NCCL, these use the communicator of all ranks. Others get one of two, which needs no third rank.
        if batch is not None or self.bound_device_id is not None:
            return self._start(make(tensor, peer), outputs, inputs, None)
        require(peer != self._rank, "a rank can send a CUDA tensor to itself only in batch_isend_irecv")
        plan, channel = make(tensor, int(peer > self._rank)), self._cuda.channel(device, peer)
        return self._cuda.issue(channel, plan, [tensor], [], True, self._timeout)

    def _short_form(self, name: str, *arguments: Any, **named: Any) -> Any:
        """Lets PyTorch turn a call such as `group.allreduce(tensor)` into the full form, which it then calls."""
        given = (argument for argument in arguments if argument is not None)
        return getattr(dist.ProcessGroup, name)(self, *given, **named)

    def _reduction(self, opts: Any, tensor: Tensor) -> Reduction:
        return Reduction(_op(opts), tensor.dtype, self._rank, self._size)

    def _root(self, opts: Any) -> int:
        root: int = 0 if opts is None else opts.rootRank
        require(0 <= root < self._size, f"the group has no rank {root} to be the root")
        return root

    def _wholes_and_parts(self, wholes: Tensors, parts: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        require(len(wholes) == len(parts), "the call takes as many outputs as inputs")
        for whole, part in zip(wholes, parts):
            whole_and_part(whole, part, self._size)
        return [dense(whole) for whole in wholes], [dense(part) for part in parts]
