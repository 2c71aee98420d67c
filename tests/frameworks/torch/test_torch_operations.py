"""Collectives on torch tensors: conversion, gradients, sparse tensors and SyncBatchNorm."""

import horovod.torch as hvd
import pytest
import torch
from torch.testing import assert_close

DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


def values(rank, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rank)
    return (torch.rand(shape, generator=generator, dtype=torch.float64) * 20).to(dtype)


def assert_same(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_every_dtype_in_every_collective(everywhere):
    def main():
        rank, size = hvd.rank(), hvd.size()
        for dtype in DTYPES:
            for rows in (0, size, 9000 * size):
                parts = [values(r, 4, rows, dtype=dtype).t() for r in range(size)]  # not contiguous
                own = parts[rank]
                half = dtype in (torch.float16, torch.bfloat16)
                total = sum(part.float() if half else part for part in parts).to(dtype)
                check = assert_same if half else assert_close
                check(hvd.allreduce(own, op=hvd.Sum), total)
                check(hvd.reducescatter(own, op=hvd.Sum), total.tensor_split(size)[rank])
                assert_same(hvd.allgather(own), torch.cat(parts))
                assert_same(hvd.broadcast(own, 1), parts[1])
                assert_same(
                    hvd.alltoall(own), torch.cat([p.tensor_split(size)[rank] for p in parts])
                )
                assert hvd.allreduce_(own, op=hvd.Sum) is own
                check(own, total)

    everywhere(main)


def test_bfloat16_rounds_as_torch_does(on_ranks):
    def main():
        bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
        parts = [bits.view(torch.bfloat16), bits.roll(12_345).view(torch.bfloat16)]
        expected = ((parts[0].float() + parts[1].float()) * 0.5).bfloat16()
        assert_same(hvd.allreduce(parts[hvd.rank()]), expected)
        assert_same(hvd.allreduce(parts[hvd.rank()], op=hvd.Max), torch.maximum(*parts))
        assert hvd.allreduce(torch.tensor(3, dtype=torch.bfloat16), prescale_factor=0.5) == 1.5

    on_ranks(2, main)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [2, 3])
def test_half_types_give_the_same_bits_in_short_and_long_tensors(on_ranks, size, dtype):
    def main():
        own = torch.arange(-(2**15), 2**15, dtype=torch.int16).roll(777 * hvd.rank()).view(dtype)
        for op in (hvd.Sum, hvd.Average):
            pieces = [hvd.allreduce_(piece.clone(), op=op) for piece in own.split(512)]
            assert_same(hvd.allreduce_(own.clone(), op=op), torch.cat(pieces))

    on_ranks(size, main)


def test_forms_and_views(everywhere):
    def main():
        rank, size = hvd.rank(), hvd.size()
        parameter = torch.nn.Parameter(torch.full((2,), float(rank)))
        assert hvd.synchronize(hvd.broadcast_async_(parameter, 1)) is parameter
        assert parameter.tolist() == [1, 1]
        assert not hvd.synchronize(hvd.allreduce_async(parameter)).requires_grad

        with torch.inference_mode():
            whole = torch.ones(2, 4)
            hvd.synchronize(hvd.allreduce_async_(whole[:, ::2], op=hvd.Sum))
        assert whole.tolist() == [[size, 1, size, 1]] * 2
        conjugate = torch.tensor([1j]).conj()
        assert hvd.allreduce_(conjugate, op=hvd.Sum).item() == -1j * size
        assert hvd.allreduce(torch.tensor(-3 * (rank == 0))).item() == int(-3 / size)

        splits = torch.ones(size, dtype=torch.int32)
        output, received = hvd.alltoall(torch.full((size + 1,), rank), splits)
        assert output.tolist() == list(range(size))
        assert_same(received, splits)

        rounded = hvd.allreduce(torch.tensor([1.0001]), compression=hvd.Compression.fp16)
        assert_same(rounded, torch.ones(1))
        with pytest.raises(ValueError, match="dense"):
            hvd.allreduce(torch.eye(2).to_sparse())
        with pytest.raises(ValueError, match="float8"):
            hvd.allreduce(torch.zeros(1, dtype=torch.float8_e5m2))
        with pytest.raises(TypeError, match="not float"):
            hvd.allreduce(1.0)

    everywhere(main)


def test_gradients(everywhere):
    def main():
        rank, size = hvd.rank(), hvd.size()

        def gradient(function, *shape):
            """Return the input's gradient, given upstream gradients of rank + 1 times a ramp."""
            own = values(rank, *shape).requires_grad_()
            output = function(own)
            output.backward(ramp(len(output)) * (rank + 1))
            return own.grad

        def ramp(length):
            return torch.arange(1.0, length + 1, dtype=torch.float64)

        mean = (size + 1) / 2
        factors = {"prescale_factor": 2.0, "postscale_factor": 3.0}
        assert_close(gradient(hvd.allreduce, 3), ramp(3) * mean)
        summed = gradient(lambda x: hvd.allreduce(x, name="n", op=hvd.Sum, **factors), 3)
        assert_close(summed, ramp(3) * mean * size * 6)
        halved = gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16), 3)
        assert_close(halved, ramp(3) * mean)

        start = sum(range(rank))
        assert_close(gradient(hvd.allgather, rank), (ramp(rank) + start) * mean)
        assert_close(gradient(lambda x: hvd.broadcast(x, 1), 3), ramp(3) * mean * (rank == 1))

        # Each rank gets one row from each, and the last row goes nowhere.
        scattered = gradient(lambda x: hvd.alltoall(x, [1] * size)[0], size + 1)
        assert scattered.tolist() == [*((rank + 1) * (peer + 1) for peer in range(size)), 0]

        lengths = [len(part) for part in ramp(5).tensor_split(size)]
        gathered = torch.cat([ramp(length) * (r + 1) for r, length in enumerate(lengths)])
        assert_close(gradient(hvd.reducescatter, 5), gathered)
        summed = gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, **factors), 5)
        assert_close(summed, gathered * 6 * size)

        for grouped, single in (
            (hvd.grouped_allreduce, hvd.allreduce),
            (hvd.grouped_allgather, hvd.allgather),
            (hvd.grouped_reducescatter, hvd.reducescatter),
        ):
            both = gradient(lambda x, f=grouped: f([torch.ones(2), x * 2, x])[1], 5)
            assert_close(both, gradient(single, 5) * 2)

        own = values(rank, 3).requires_grad_()
        [first] = torch.autograd.grad(hvd.allreduce(own).square().sum(), own, create_graph=True)
        assert torch.autograd.grad(first.sum(), own)[0].tolist() == pytest.approx([2] * 3)

    everywhere(main)


def test_sparse_allreduce(everywhere):
    def main():
        parts = [values(r, 4, 3) * (values(r, 4, 3) < 5 * r) for r in range(hvd.size())]
        for sparse_dims in (1, 2):
            own = parts[hvd.rank()].to_sparse(sparse_dims)
            waits = [hvd.sparse_allreduce_async(own, str(op), op) for op in (hvd.Average, hvd.Sum)]
            assert_close(waits[1]().to_dense(), sum(parts))
            assert_close(waits[0]().to_dense(), sum(parts) / hvd.size())
        with pytest.raises(hvd.HorovodInternalError, match="size"):
            hvd.sparse_allreduce_async(torch.eye(2 + hvd.rank()).to_sparse(), "s", hvd.Sum)()

    everywhere(main)


def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(everywhere):
    def main():
        rank, size = hvd.rank(), hvd.size()
        for options in ({}, {"momentum": None}, {"affine": False, "track_running_stats": False}):
            layer = hvd.SyncBatchNorm(3, **options).double()
            plain = torch.nn.BatchNorm1d(3, **options).double()
            for step in range(2):
                # At first, rank 0 has no samples at all.
                inputs = [values(r, r + step, 3, 4).requires_grad_() for r in range(size)]
                upstream = [values(r + 9, r + step, 3, 4) for r in range(size)]
                own = inputs[rank].detach().requires_grad_()
                (output := layer(own)).backward(upstream[rank])
                (expected := plain(torch.cat(inputs))).backward(torch.cat(upstream))
                assert_close(output, expected.split([len(each) for each in inputs])[rank])
                assert_close(own.grad, inputs[rank].grad)
            assert_close(layer.state_dict(), plain.state_dict())
            for mine, whole in zip(layer.parameters(), plain.parameters(), strict=True):
                assert_close(hvd.allreduce(mine.grad, op=hvd.Sum), whole.grad)
        layer = hvd.SyncBatchNorm(3)
        far = [values(r, 8, 3).float() + 10_000 for r in range(size)]
        exact = torch.nn.functional.batch_norm(torch.cat(far).double(), None, None, training=True)
        assert_close(layer(far[rank]), exact.chunk(size)[rank].float(), atol=1e-3, rtol=0)
        assert layer(far[rank].bfloat16()).dtype == torch.bfloat16
        if rank == 0:  # evaluation needs no other rank
            layer.eval()(far[0])
            with pytest.raises(ValueError, match="2 dimensions"):
                layer(torch.ones(3))
        with pytest.raises(ValueError, match="more than 1 value"):
            layer.train()(torch.ones(int(rank == 0), 3))

    everywhere(main)


def test_sync_batch_norm_saves_no_more_for_backward_than_batch_norm(on_ranks):
    def saved_bytes(layer, inputs):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = layer(inputs)
        assert not any(map(torch.is_tensor, getattr(output.grad_fn, "__dict__", {}).values()))
        return sum(sizes.values())

    def main():
        for dtype in (torch.bfloat16, torch.float32):
            inputs = values(hvd.rank(), 8, 4, 16, 16, dtype=dtype).requires_grad_()
            saved = saved_bytes(hvd.SyncBatchNorm(4), inputs)
            assert inputs.nbytes <= saved <= saved_bytes(torch.nn.BatchNorm2d(4), inputs)

    on_ranks(2, main)


def test_sync_batch_norm_in_half_precision_and_with_a_gradient_penalty(on_ranks):
    def gradients(layer, inputs, upstream, with_penalty):
        inputs = inputs.clone().requires_grad_()
        loss = (layer(inputs).tanh() * upstream).sum()
        if with_penalty:
            loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        return torch.autograd.grad(loss, [inputs, layer.weight, layer.bias])

    def main():
        for dtype, with_penalty, error in (
            (torch.float64, True, 1e-9),
            (torch.bfloat16, False, 0.03),
        ):
            inputs, upstream = (values(seed, 8, 3, 5, dtype=dtype) / 20 for seed in (0, 1))
            own = [each.chunk(2)[hvd.rank()] for each in (inputs, upstream)]
            layer = hvd.SyncBatchNorm(3).to(torch.promote_types(dtype, torch.float32))
            of_inputs, *others = gradients(layer, *own, with_penalty)
            actual = [hvd.allgather(of_inputs), *hvd.grouped_allreduce(others, op=hvd.Sum)]
            plain = torch.nn.BatchNorm1d(3).double()
            expected = gradients(plain, inputs.double(), upstream.double(), with_penalty)
            assert_close(actual, list(expected), atol=error, rtol=error, check_dtype=False)

    on_ranks(2, main)


def test_large_outputs_are_aligned_and_apart(on_ranks):
    def main():
        own = values(hvd.rank(), 10_000)
        outputs = [hvd.allgather(own) for _ in range(3)] + list(hvd.grouped_allgather([own]))
        for output in outputs:
            assert_same(output, torch.cat([values(0, 10_000), values(1, 10_000)]))
        assert [output.data_ptr() % 64 for output in outputs] == [0] * 4
        assert len({output.data_ptr() for output in outputs}) == 4

    on_ranks(2, main)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_traced_function_repeats_its_collectives_or_is_refused(on_ranks, mode):
    def main():
        def trace(function):
            with mode():
                return torch.jit.trace(function, torch.zeros(4), check_trace=False)

        own = torch.arange(4.0) + hvd.rank()
        for function in (
            hvd.allreduce,
            hvd.allgather,
            hvd.alltoall,
            hvd.reducescatter,
            lambda x: hvd.broadcast(x, 1),
            lambda x: hvd.allreduce(x.long(), op=hvd.Max),
            lambda x: x + hvd.allreduce(own),
        ):
            assert_same(trace(lambda x, call=function: call(x))(own), function(own))
        for function in (hvd.allreduce_, lambda x: hvd.synchronize(hvd.allreduce_async(x))):
            with pytest.raises(RuntimeError, match="can't record an in-place or asynchronous"):
                trace(lambda x, call=function: call(x))

    on_ranks(2, main)


def test_a_trace_repeats_the_programs_own_function_with_a_collective_in_place(on_ranks):
    def main():
        class Average(torch.autograd.Function):
            @staticmethod
            def forward(ctx, tensor):
                return hvd.allreduce_(tensor.clone())

        traced = torch.jit.trace(lambda x: Average.apply(x), torch.zeros(4), check_trace=False)
        assert_same(traced(torch.arange(4.0) + hvd.rank()), torch.arange(4.0) + 0.5)

    on_ranks(2, main)
