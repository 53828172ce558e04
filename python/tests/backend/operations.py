"""Every operation, against Gloo and against a result that is worked out locally."""

import functools
import gc
import itertools
import weakref
from datetime import timedelta

import pytest
import tenon
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp

from common import HAS_BACKEND, RANK, RANKS, SIZE, assert_same, fresh_group, values

GLOO = dist.new_group(backend="gloo", timeout=timedelta(seconds=30))
NEXT, PREVIOUS, ROOT = (RANK + 1) % SIZE, (RANK - 1) % SIZE, 1

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]
GLOO_TYPES = [*FLOATS, *INTEGERS, torch.complex64]
MORE_INTEGERS = [torch.int16, torch.uint16, torch.uint32, torch.uint64]
ALL_TYPES = [*GLOO_TYPES, *MORE_INTEGERS, torch.float8_e4m3fn, torch.float8_e5m2]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
GLOO_REDUCTIONS = [
    *itertools.product(FLOATS + INTEGERS, ARITHMETIC),
    *itertools.product(INTEGERS, BITWISE),
    (torch.complex64, ReduceOp.SUM),
]
MORE_REDUCTIONS = [
    *itertools.product(MORE_INTEGERS, ARITHMETIC | BITWISE),
    *itertools.product([*FLOATS, torch.int32, torch.complex128], [ReduceOp.AVG]),
]


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


class Case:
    """One way to make a call: the group, the type, how tensors lie, and whether it blocks."""

    def __init__(self, group, dtype, op, lay=torch.clone, async_op=False):
        self.group, self.dtype, self.op, self.lay, self.async_op = group, dtype, op, lay, async_op

    def __repr__(self):
        return repr(vars(self))

    def of(self, rank, rows=6):
        return self.lay(values(rank, self.dtype, rows))

    def blank(self, rows=6):
        return self.lay(torch.zeros(rows, 4).to(self.dtype))

    def reduced(self, offset=0, rows=6):
        operands = [values(rank + offset, self.dtype, rows) for rank in RANKS]
        if self.op == ReduceOp.AVG:
            wide = torch.complex128 if self.dtype.is_complex else torch.float64
            total = sum(operand.to(wide) for operand in operands)
            if self.dtype.is_complex:
                return torch.view_as_complex(torch.view_as_real(total) / SIZE)
            return (total / SIZE).to(self.dtype)
        if self.dtype in MORE_INTEGERS:
            operands = [operand.long() for operand in operands]
        return functools.reduce((ARITHMETIC | BITWISE)[self.op], operands).to(self.dtype)

    def call(self, function, *args, **keywords):
        if self.op is not None:
            keywords["op"] = self.op
        work = function(*args, group=self.group, async_op=self.async_op, **keywords)
        if self.async_op:
            work.wait()

    def coalesce(self, function, pairs, **keywords):
        with dist._coalescing_manager(self.group, async_ops=self.async_op) as manager:
            for pair in pairs:
                function(*pair, group=self.group, **keywords)
        manager.wait()


def compared(shared, more):
    """Makes a check of a function that returns what a call gave, and what it should give."""

    def decorate(call):
        def check():
            with fresh_group() as group:
                for (dtype, op), lay, async_op in itertools.product(
                    shared + more, [torch.clone, strided], [False, True]
                ):
                    case = Case(group, dtype, op, lay, async_op)
                    assert_same(*call(case), case)
                for dtype, op in shared:
                    ours, gloos = (call(Case(one, dtype, op))[0] for one in (group, GLOO))
                    assert_same(ours, gloos, (dtype, op))

        return check

    return decorate


def moves(gloo_takes=GLOO_TYPES):
    more = [dtype for dtype in ALL_TYPES if dtype not in gloo_takes]
    return compared([(dtype, None) for dtype in gloo_takes], [(dtype, None) for dtype in more])


reduces = compared(GLOO_REDUCTIONS, MORE_REDUCTIONS)


@reduces
def check_all_reduce(case):
    case.call(dist.all_reduce, tensor := case.of(RANK))
    return [tensor], [case.reduced()]


@reduces
def check_all_reduce_coalesced(case):
    case.call(dist.all_reduce_coalesced, tensors := [case.of(RANK), case.of(RANK + 5, 2)])
    return tensors, [case.reduced(), case.reduced(5, 2)]


@reduces
def check_reduce(case):
    case.call(dist.reduce, tensor := case.of(RANK), ROOT)
    return ([tensor], [case.reduced()]) if RANK == ROOT else ([], [])


@reduces
def check_reduce_scatter(case):
    blocks = [case.of(RANK + 10 * to) for to in RANKS]
    case.call(dist.reduce_scatter, output := case.blank(), blocks)
    return [output], [case.reduced(10 * RANK)]


@compared([], [(torch.float32, ReduceOp.SUM)])
def check_uneven_reduce_scatter(case):
    blocks = [case.of(RANK, rows=to) for to in RANKS]
    case.call(dist.reduce_scatter, output := case.blank(RANK), blocks)
    return [output], [case.reduced(rows=RANK)]


@reduces
def check_reduce_scatter_tensor(case):
    case.call(dist.reduce_scatter_tensor, output := case.blank(2), case.of(RANK))
    return [output], [case.reduced().chunk(SIZE)[RANK]]


@reduces
def check_reduce_scatter_coalesced(case):
    outputs, inputs = [case.blank(2), case.blank(1)], [case.of(RANK), case.of(RANK, 3)]
    case.coalesce(dist.reduce_scatter_tensor, zip(outputs, inputs, strict=True), op=case.op)
    return outputs, [case.reduced(rows=rows).chunk(SIZE)[RANK] for rows in (6, 3)]


@moves()
def check_broadcast(case):
    case.call(dist.broadcast, tensor := case.of(RANK), ROOT)
    return [tensor], [case.of(ROOT)]


@moves()
def check_all_gather(case):
    case.call(dist.all_gather, blocks := [case.blank() for _ in RANKS], case.of(RANK))
    return blocks, [case.of(rank) for rank in RANKS]


@moves([])
def check_uneven_all_gather(case):
    case.call(dist.all_gather, blocks := [case.blank(r) for r in RANKS], case.of(RANK, RANK))
    return blocks, [case.of(rank, rank) for rank in RANKS]


@moves()
def check_all_gather_into_tensor(case):
    case.call(dist.all_gather_into_tensor, output := case.blank(18), case.of(RANK))
    return output.chunk(SIZE), [case.of(rank) for rank in RANKS]


@moves()
def check_all_gather_coalesced(case):
    outputs = [[case.blank(), case.blank(2)] for _ in RANKS]
    case.call(dist.all_gather_coalesced, outputs, [case.of(RANK), case.of(RANK, 2)])
    return [*itertools.chain(*outputs)], [case.of(r, rows) for r in RANKS for rows in (6, 2)]


@moves()
def check_all_gather_into_tensor_coalesced(case):
    outputs, inputs = [case.blank(18), case.blank(6)], [case.of(RANK), case.of(RANK, 2)]
    case.coalesce(dist.all_gather_into_tensor, zip(outputs, inputs, strict=True))
    blocks = [block for output in outputs for block in output.chunk(SIZE)]
    return blocks, [case.of(rank, rows) for rows in (6, 2) for rank in RANKS]


@moves([*FLOATS, *INTEGERS])
def check_gather(case):
    blocks = [case.blank() for _ in RANKS if RANK == ROOT]
    case.call(dist.gather, case.of(RANK), blocks, ROOT)
    return blocks, [case.of(rank) for rank in RANKS if RANK == ROOT]


@moves()
def check_scatter(case):
    blocks = [case.of(rank) for rank in RANKS if RANK == ROOT]
    case.call(dist.scatter, output := case.blank(), blocks, ROOT)
    return [output], [case.of(RANK)]


# Gloo has this only in recent versions.
@moves(GLOO_TYPES if HAS_BACKEND else [])
def check_all_to_all(case):
    outputs = [case.blank() for _ in RANKS]
    case.call(dist.all_to_all, outputs, [case.of(10 * RANK + to) for to in RANKS])
    return outputs, [case.of(10 * source + RANK) for source in RANKS]


@moves([])
def check_uneven_all_to_all(case):
    # Rank 0 alone has even blocks.
    outputs = [case.blank(1 + source * RANK) for source in RANKS]
    case.call(dist.all_to_all, outputs, [case.of(RANK, 1 + RANK * to) for to in RANKS])
    return outputs, [case.of(source, 1 + source * RANK) for source in RANKS]


@moves()
def check_all_to_all_single(case):
    case.call(dist.all_to_all_single, output := case.blank(), case.of(RANK))
    return output.chunk(SIZE), [case.of(source).chunk(SIZE)[RANK] for source in RANKS]


@moves()
def check_all_to_all_single_with_splits(case):
    rows = [[2, 2, 2], [2, 0, 4], [2, 3, 1]]
    got = [sent[RANK] for sent in rows]
    # Rank 0 sends even parts, so it need not give them.
    splits = got, rows[RANK] if RANK else None
    case.call(dist.all_to_all_single, output := case.blank(sum(got)), case.of(RANK), *splits)
    return output.split(got), [case.of(source).split(rows[source])[RANK] for source in RANKS]


@moves()
def check_all_to_all_single_with_splits_on_only_some_ranks(case):
    rows = [[2, 2, 2], [2, 0, 4], [2, 3, 1]]
    got = [sent[RANK] for sent in rows]
    splits = (got, rows[RANK]) if RANK else ()
    case.call(dist.all_to_all_single, output := case.blank(sum(got)), case.of(RANK), *splits)
    return output.split(got), [case.of(source).split(rows[source])[RANK] for source in RANKS]


@moves()
def check_batch_isend_irecv(case):
    outputs = [case.blank(), case.blank()]
    batch = [
        dist.P2POp(dist.irecv, outputs[0], PREVIOUS, case.group),
        dist.P2POp(dist.irecv, outputs[1], NEXT, case.group),
        dist.P2POp(dist.isend, case.of(RANK), NEXT, case.group),
        dist.P2POp(dist.isend, case.of(RANK + 5), PREVIOUS, case.group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return outputs, [case.of(PREVIOUS), case.of(NEXT + 5)]


@moves()
def check_send_and_recv_by_tag_from_any_source(case):
    if RANK != ROOT:
        dist.send(case.of(RANK), ROOT, case.group, tag=RANK)
        return [], []
    outputs = [case.blank(), case.blank()]
    assert dist.recv(outputs[0], group=case.group, tag=2) == 2
    assert dist.recv(outputs[1], 0, case.group) == 0
    return outputs, [case.of(2), case.of(0)]


def total(rows=6):
    return sum(values(rank, rows=rows) for rank in RANKS)


def check_objects():
    dist.all_gather_object(everyone := [None] * SIZE, "x" * RANK)
    assert everyone == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": RANK}], ROOT)
    assert objects == [{"from": ROOT}]
    dist.gather_object([RANK], gathered := [None] * SIZE if RANK == ROOT else None, ROOT)
    assert gathered == ([[0], [1], [2]] if RANK == ROOT else None)
    dist.scatter_object_list(mine := [None], ["a", "bb", "ccc"], ROOT)
    assert mine == [["a", "bb", "ccc"][RANK]]
    if RANK == 0:
        dist.send_object_list([{1, 2}], 2)
    elif RANK == 2:
        assert dist.recv_object_list(mine, 0) == 0 and mine == [{1, 2}]


def check_functional_collectives():
    world, mine = dist.group.WORLD, values(RANK)
    got = [
        functional.all_reduce(mine, "sum", world),
        *functional.all_reduce_coalesced([mine], "sum", world),
        functional.broadcast(mine, ROOT, world),
        functional.all_gather_tensor(mine, 0, world),
        functional.reduce_scatter_tensor(mine, "sum", 0, world),
        functional.all_to_all_single(mine, None, None, world),
    ]
    expected = [total(), total(), values(ROOT), torch.cat([values(rank) for rank in RANKS])]
    expected += [total().chunk(SIZE)[RANK], torch.cat([values(r).chunk(SIZE)[RANK] for r in RANKS])]
    assert_same(got, expected)
    dist.all_reduce(wrapper := functional.all_reduce(mine, "sum", world))
    assert_same([wrapper], [total() * SIZE])


def check_short_forms_of_the_methods():
    world = dist.group.WORLD
    world.allreduce(first := values(RANK)).wait()
    world.allreduce([second := values(RANK)], op=ReduceOp.SUM).wait()
    world.broadcast(third := values(RANK), root=ROOT).wait()
    world.allgather([blocks := [torch.zeros(6, 4) for _ in RANKS]], [values(RANK)]).wait()
    world.barrier().wait()
    assert_same([first, second, third, blocks[2]], [total(), total(), values(ROOT), values(2)])


def check_futures_give_the_tensors_and_may_wait_in_callbacks():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    future = dist.all_reduce(strided(values(RANK)), async_op=True).get_future()
    assert_same(future.then(again).wait(), [total() * SIZE])
    received = dist.irecv(strided(values(RANK)), PREVIOUS).get_future()
    dist.isend(values(RANK), NEXT).get_future().wait()
    assert_same(received.wait(), [values(PREVIOUS)])


def check_work_can_be_polled_and_waited_for_again():
    tensor = values(RANK)
    if RANK == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        with pytest.raises(tenon.TimeoutError):
            work.wait(timedelta(milliseconds=10))
    dist.barrier(GLOO)
    if RANK != 0:
        work = dist.all_reduce(tensor, async_op=True)
    assert work.wait() and work.is_completed() and work.is_success()
    assert_same(work.result(), [total()])


def check_a_barrier_completes_earlier_collectives():
    tensors = [torch.ones(1 << 20), strided(torch.ones(1 << 20)), torch.ones(1 << 20)]
    for tensor in tensors:
        dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    assert all(tensor[-1] == SIZE and tensor.eq(SIZE).all() for tensor in reversed(tensors))


def check_a_tensor_lives_while_it_is_in_flight_and_no_longer():
    if RANK != 0:
        dist.barrier(GLOO)
    tensor = torch.full([1 << 20], RANK + 1.0)
    alive, work = weakref.ref(tensor), dist.all_reduce(tensor, async_op=True)
    if RANK == 0:
        del tensor, work
        gc.collect()
        try:
            assert alive() is not None
        finally:
            dist.barrier(GLOO)
    else:
        work.wait()
        assert tensor.eq(6).all()
        del tensor, work
        assert alive() is None


def check_contiguous_tensors_are_not_copied():
    tensor, whole = values(RANK), torch.zeros(18, 4)
    blocks = list(whole.chunk(SIZE))

    def copies(call):
        with torch.profiler.profile() as profile:
            call()
        return sum(event.name == "aten::copy_" for event in profile.events())

    assert copies(lambda: dist.all_gather(blocks, tensor)) == 0
    assert_same(blocks, [values(rank) for rank in RANKS])
    assert copies(lambda: dist.all_reduce(tensor)) == 0
    assert copies(lambda: dist.all_reduce(tensor.T)) == 2


def check_an_input_may_lie_within_the_output():
    whole = values(RANK).repeat(SIZE, 1)
    dist.all_gather_into_tensor(whole, whole.chunk(SIZE)[RANK])
    assert_same(whole.chunk(SIZE), [values(rank) for rank in RANKS])
    whole = values(RANK)
    dist.reduce_scatter_tensor(mine := whole.chunk(SIZE)[RANK], whole)
    assert_same([mine], [total().chunk(SIZE)[RANK]])
    dist.all_to_all_single(whole := values(RANK), whole)
    assert_same(whole.chunk(SIZE), [values(rank).chunk(SIZE)[RANK] for rank in RANKS])


def check_tensors_that_require_grad_or_belong_to_inference_mode():
    for lay, async_op in itertools.product([torch.clone, strided], [False, True]):
        case = Case(None, torch.float32, ReduceOp.SUM, lay, async_op)
        case.call(dist.all_reduce, leaf := case.of(RANK).requires_grad_())
        with torch.inference_mode():
            case.call(dist.all_reduce, inside := case.of(RANK))
            outside = case.of(RANK)
        case.call(dist.all_reduce, outside)
        assert_same([leaf, inside, outside], [total()] * 3)
        assert leaf.grad_fn is None


def check_scalars_empty_tensors_and_lazy_conjugates():
    dist.all_reduce(scalar := torch.tensor(2.0))
    dist.all_reduce(torch.empty(0, 3))
    dist.all_gather(scalars := [torch.tensor(0) for _ in RANKS], torch.tensor(RANK))
    assert scalar == 6 and scalars == [0, 1, 2]
    # PyTorch's dispatcher gives any back end a copy of a conjugate view, and drops that copy.
    dist.reduce(conjugate := torch.tensor([1 + 2j]).conj(), ROOT)
    dist.reduce(gloos := torch.tensor([1 + 2j]).conj(), ROOT, group=GLOO)
    assert RANK != ROOT or conjugate == (gloos if HAS_BACKEND else 3 - 6j)


def check_premul_sum():
    factors = [0.5, torch.tensor([RANK + 1.0])]
    for dtype, factor, async_op in itertools.product(FLOATS, factors, [False, True]):
        case = Case(None, dtype, dist._make_nccl_premul_sum(factor), async_op=async_op)
        scale = (lambda _: 0.5) if factor is factors[0] else (lambda rank: rank + 1)
        due = sum(case.of(rank) * scale(rank) for rank in RANKS)
        case.call(dist.all_reduce, everywhere := case.of(RANK))
        case.call(dist.reduce, at_root := case.of(RANK), ROOT)
        case.call(dist.reduce_scatter_tensor, part := case.blank(2), whole := case.of(RANK))
        case.call(dist.reduce_scatter, block := case.blank(2), list(whole.chunk(SIZE)))
        assert_same([everywhere, at_root], [due, due if RANK == ROOT else case.of(RANK)], case)
        assert_same([part, block, whole], [due.chunk(SIZE)[RANK]] * 2 + [case.of(RANK)], case)


def check_coalescing():
    tensors = [values(RANK), values(RANK, rows=2), strided(values(RANK)), values(RANK)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.all_reduce(tensors[0])
        dist.all_reduce(tensors[1])
        dist.irecv(tensors[2], PREVIOUS)
        dist.isend(tensors[3], NEXT)
    manager.wait()
    assert_same(tensors, [total(), total(2), values(PREVIOUS), values(RANK)])


def check_meta_and_fake_tensors_move_nothing():
    def call_all(make):
        dist.all_reduce(tensor := make(2))
        dist.all_reduce(tensor, async_op=True).wait()
        dist.broadcast(tensor, 0)
        dist.all_gather([make(2) for _ in RANKS], tensor)
        dist.reduce_scatter_tensor(tensor, make(2 * SIZE))
        dist.all_to_all_single(make(SIZE), make(SIZE))
        dist.send(tensor, 1)
        dist.recv(tensor, 1)

    # One rank alone makes the calls, so any that did communicate would spoil the last.
    if RANK == 0:
        call_all(lambda length: torch.ones(length, device="meta"))
        with FakeTensorMode():
            call_all(torch.ones)
            dist.barrier()
    dist.all_reduce(tensor := values(RANK))
    assert_same([tensor], [total()])
