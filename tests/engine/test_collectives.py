"""Every collective of hvrun.numpy, against NumPy, on each transport."""

import functools
import math
import zlib

import numpy as np
import pytest
from support.arrays import assert_same

import hvrun.numpy as hvd

pytestmark = [pytest.mark.contract, pytest.mark.on_nccl_too]
INTEGERS = ["uint8", "int8", "uint16", "int16", "int32", "int64"]
FLOATS = ["float16", "float32", "float64"]
ALL = [*INTEGERS, *FLOATS, "bool", "complex64", "complex128"]
# Empty, scalar, small, past the one-shot sum, and several chunks with an odd end.
SHAPES = [(0,), (2, 0), (), (1,), (5, 3), (20_001,), (3, 200_003)]
PERIOD = 10_007  # of long arrays; a prime, so that a misplaced chunk shows


def values(rank, shape, dtype):
    if math.prod(shape) > PERIOD:
        return np.resize(values(rank, (PERIOD,), dtype), shape)
    generator = np.random.default_rng(rank)
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    if dtype in INTEGERS:
        return np.asarray(generator.integers(0 if dtype[0] == "u" else -100, 100, shape), dtype)
    real = generator.standard_normal(shape)
    return np.asarray(
        real + 1j * real[..., None].T.reshape(shape) if "complex" in dtype else real, dtype
    )


def everyones(shape, dtype):
    return [values(rank, shape, dtype) for rank in range(hvd.size())]


def test_allreduce_sums_every_dtype_and_shape(everywhere):
    is_nccl = everywhere.is_nccl

    def main():
        digests = []
        for dtype in ALL:
            for shape in SHAPES:
                parts = everyones(shape, dtype)
                own = parts[hvd.rank()].copy()
                result = hvd.allreduce(own, op=hvd.Sum)
                assert_same(own, parts[hvd.rank()])
                wide = [part.astype("float32") if dtype == "float16" else part for part in parts]
                expected = np.asarray(functools.reduce(np.add, wide)).astype(dtype)
                # The libraries add floats in an order of their own, and two levels host by host.
                if dtype in ("float32", "float64") or (
                    "complex" in dtype and hvd.local_size() < hvd.size()
                ):
                    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
                    np.testing.assert_allclose(result, expected, atol=1e-5)
                elif is_nccl and dtype == "float16":  # which NCCL sums in its own precision
                    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
                    np.testing.assert_allclose(result, expected, atol=0.004 * hvd.size())
                else:
                    assert_same(result, expected)
                digests.append(zlib.crc32(result.tobytes()))
        return tuple(digests)

    assert len(set(everywhere(main))) == 1


def test_allreduce_ops(everywhere):
    is_nccl = everywhere.is_nccl

    def main():
        for dtype in ("int32", "float16", "float64", "bool"):
            for shape in [(7,), (50_000,)]:
                parts = everyones(shape, dtype)
                own = parts[hvd.rank()]
                assert_same(hvd.allreduce(own, op=hvd.Min), np.min(parts, 0))
                assert_same(hvd.allreduce(own, op=hvd.Max), np.max(parts, 0))
                product = np.prod(parts, 0, "float32" if dtype == "float16" else dtype)
                result = hvd.allreduce(own, op=hvd.Product)
                if "float" in dtype and hvd.local_size() < hvd.size():  # multiplied host by host
                    last_bit = 2 * np.finfo(dtype).eps
                    np.testing.assert_allclose(result, product.astype(dtype), last_bit, 1e-7)
                elif "float" in dtype and is_nccl:  # rounded after each factor
                    limits = np.finfo(dtype)
                    rounding = hvd.size() * limits.eps
                    np.testing.assert_allclose(result, product, rounding, limits.tiny)
                else:
                    assert_same(result, product.astype(dtype))
        for dtype in ("float32", "complex128"):
            parts = everyones((9,), dtype)
            np.testing.assert_allclose(hvd.allreduce(parts[hvd.rank()]), np.mean(parts, 0), 1e-5)

    everywhere(main)


def test_scale_factors_and_integer_averages(everywhere):
    def main():
        size = hvd.size()
        for shape in [(11,), (70_001,)]:
            parts = everyones(shape, "int64")
            own = parts[hvd.rank()]
            assert_same(hvd.allreduce(own), np.trunc(sum(parts) / size).astype("int64"))
            scaled = np.trunc(sum(np.trunc(part * 0.3) for part in parts) * 1.7).astype("int64")
            factors = {"op": hvd.Sum, "prescale_factor": 0.3, "postscale_factor": 1.7}
            assert_same(hvd.allreduce(own, **factors), scaled)
            assert_same(hvd.allreduce_(own.copy(), **factors), scaled)
            np.testing.assert_allclose(
                hvd.allreduce(own * 1.0, **factors), sum(parts) * 0.51, atol=1e-9
            )
        assert hvd.allreduce(np.int8(120)) == 120
        assert hvd.allreduce(2**60 + 1) == 2**60 + 1
        assert hvd.allreduce(np.float16(60_000)) == 60_000
        with pytest.deprecated_call():
            assert hvd.allreduce(1, average=False) == size

    everywhere(main)


def test_in_place_async_and_grouped_forms(everywhere):
    def main():
        specs = [((3, 4), "float64"), ((), "int32"), ((300_000,), "float64"), ((5,), "int32")]
        expected = [sum(everyones(*spec)) for spec in specs]

        def own():
            return [values(hvd.rank(), *spec) for spec in specs]

        def check(results, container):
            assert type(results) is container
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result, wanted, atol=1e-12)

        check(hvd.grouped_allreduce(own(), op=hvd.Sum), list)
        check(hvd.synchronize(hvd.grouped_allreduce_async(own(), op=hvd.Sum)), tuple)
        hvd.grouped_allreduce_(arrays := own(), op=hvd.Sum)
        check(arrays, list)
        hvd.synchronize(hvd.grouped_allreduce_async_(arrays := own(), op=hvd.Sum))
        check(arrays, list)
        check([hvd.synchronize(hvd.allreduce_async(a, op=hvd.Sum)) for a in own()], list)
        assert hvd.grouped_allreduce([]) == []

        whole = np.ones((4, 6))
        view = whole[:, ::2]
        assert hvd.synchronize(hvd.allreduce_async_(view, op=hvd.Sum)) is view
        assert_same(whole, np.tile([hvd.size(), 1.0], (4, 3)))

    everywhere(main)


def test_broadcast(everywhere):
    def main():
        for root, dtype in enumerate(ALL):
            root %= hvd.size()
            for shape in SHAPES:
                own, expected = values(hvd.rank(), shape, dtype), values(root, shape, dtype)
                assert_same(hvd.broadcast(own, root), expected)
                assert_same(own, values(hvd.rank(), shape, dtype))
                assert hvd.broadcast_(own, root) is own
                assert_same(own, expected)
        assert hvd.synchronize(hvd.broadcast_async(hvd.rank(), 1)) == 1
        hvd.synchronize(hvd.broadcast_async_((own := np.full((2, 3), hvd.rank())).T, 1))
        assert (own == 1).all()

    everywhere(main)


def test_ragged_allgather(everywhere):
    def main():
        for dtype in ALL:
            for rows, tail in [(0, ()), (1, (2, 3)), (2, (0,)), (70_001, (3,))]:
                parts = [values(r, (rows * r, *tail), dtype) for r in range(hvd.size())]
                assert_same(hvd.allgather(parts[hvd.rank()]), np.concatenate(parts))
        pair = [[hvd.rank()], np.ones((hvd.rank(), 2))]
        for ranks, ones in (
            hvd.grouped_allgather(pair),
            hvd.synchronize(hvd.grouped_allgather_async(pair)),
        ):
            assert ranks.tolist() == list(range(hvd.size()))
            assert ones.shape == (sum(range(hvd.size())), 2)
        assert hvd.synchronize(hvd.allgather_async([7])).tolist() == [7] * hvd.size()

    everywhere(main)


def test_alltoall(everywhere):
    def main():
        rank, size = hvd.rank(), hvd.size()
        for dtype in ("uint8", "float32", "bool", "complex128"):
            for most in (1, 4, 150_000):
                splits = np.random.default_rng(most).integers(0, most, (size, size))
                sent = [values(r, (splits[r].sum() + r, 2), dtype) for r in range(size)]
                expected = [np.split(sent[r], splits[r].cumsum())[rank] for r in range(size)]
                output, received = hvd.alltoall(sent[rank], splits[rank])
                assert_same(output, np.concatenate(expected))
                assert_same(received, splits[:, rank].astype("int32"))
        even = np.arange(size) + 10 * rank
        even.flags.writeable = False
        assert hvd.alltoall(even).tolist() == [rank + 10 * r for r in range(size)]
        assert hvd.synchronize(hvd.alltoall_async(even))[1].tolist() == [1] * size

    everywhere(main)


def test_reducescatter(everywhere):
    is_nccl = everywhere.is_nccl

    def main():
        rank, size = hvd.rank(), hvd.size()
        for dtype in ("int32", "float64", "complex128"):
            for shape in [(0,), (1, 2), (7, 3), (100_001, 3)]:
                parts = everyones(shape, dtype)
                expected = np.array_split(functools.reduce(np.add, parts), size)[rank]
                result = hvd.reducescatter(parts[rank], op=hvd.Sum)
                if is_nccl and dtype == "float64":  # which NCCL adds in an order of its own
                    np.testing.assert_allclose(result, expected, atol=1e-12)
                else:
                    assert_same(result, expected)
        own, mean = (
            np.arange(5.0) * rank,
            np.array_split(np.arange(5.0) * (size - 1) / 2, size)[rank],
        )
        scaled = hvd.reducescatter(own, prescale_factor=2, postscale_factor=3)
        np.testing.assert_allclose(scaled, mean * 6)
        for result in (
            hvd.synchronize(hvd.reducescatter_async(own)),
            *hvd.grouped_reducescatter([own, own]),
            *hvd.synchronize(hvd.grouped_reducescatter_async([own, own])),
        ):
            np.testing.assert_allclose(result, mean)

    everywhere(main)


def test_adasum(everywhere):
    def merge(vectors):
        if len(vectors) == 1:
            return vectors[0]
        a, b = merge(vectors[: len(vectors) // 2]), merge(vectors[len(vectors) // 2 :])
        return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

    is_nccl = everywhere.is_nccl

    def main():
        if hvd.size().bit_count() > 1:
            with pytest.raises(NotImplementedError, match="power of two"):
                hvd.allreduce(np.ones(2), op=hvd.Adasum)
            return
        if is_nccl:  # As with Horovod's NCCL, Adasum averages within a host.
            axis = np.eye(hvd.size())[hvd.rank()]
            np.testing.assert_allclose(hvd.allreduce(axis, op=hvd.Adasum), 1 / hvd.size())
            return
        lengths = [1, 5, 40_001]
        own = [values(hvd.rank(), (n,), "float64") for n in lengths]
        for n, result in zip(lengths, hvd.grouped_allreduce(own, op=hvd.Adasum), strict=True):
            np.testing.assert_allclose(result, merge(everyones((n,), "float64")), atol=1e-9)
        orthogonal = np.eye(hvd.size(), dtype="float16")[hvd.rank()]
        assert_same(hvd.allreduce(orthogonal, op=hvd.Adasum), np.ones(hvd.size(), "float16"))
        assert hvd.allreduce([2.0, 3.0], op=hvd.Adasum).tolist() == [2, 3]
        assert hvd.allreduce([0.0], op=hvd.Adasum).tolist() == [0]

    everywhere(main)


def test_compression(everywhere):
    def main():
        result = hvd.allreduce(np.full(3, 1.0001), compression=hvd.Compression.fp16)
        assert_same(result, np.ones(3))
        assert_same(hvd.allreduce([70_001], compression=hvd.Compression.fp16), np.array([70_001]))

    everywhere(main)


def test_objects(everywhere):
    def main():
        rank = hvd.rank()
        own = {"rank": rank, "big": "x" * 3_000_000, "f": lambda: rank} if rank == 1 else None
        received = hvd.broadcast_object(own, root_rank=1)
        assert (received["rank"], len(received["big"]), received["f"]()) == (1, 3_000_000, 1)
        assert rank != 1 or received is own
        assert hvd.allgather_object("x" * rank or None) == [
            "x" * r or None for r in range(hvd.size())
        ]

    everywhere(main)


@pytest.mark.slow
@pytest.mark.torch
def test_hosts_whose_ranks_alternate_as_a_cyclic_mpirun_places_them(on_ranks):
    def main():
        from unittest import mock

        from hvrun._control.client import control_client

        with mock.patch.object(control_client.current, "hosts", ("a", "b", "a", "b")):
            hvd.init()
        rank = hvd.rank()
        assert hvd.local_rank() == rank // 2
        assert hvd.allgather(np.full(rank, rank)).tolist() == [1, 2, 2, 3, 3, 3]
        assert [hvd.broadcast(rank, root) for root in range(4)] == [0, 1, 2, 3]
        assert hvd.allreduce(10**rank, op=hvd.Sum) == 1111

    on_ranks(4, main, "auto", init=False)


def test_an_object_from_outside_the_job_is_not_unpickled(on_ranks):
    def main():
        from unittest import mock

        from hvrun._control.client import control_client

        if hvd.rank() == 0:
            with mock.patch.object(control_client.current, "secret", b"another job's"):
                hvd.broadcast_object("hello")
        else:
            with pytest.raises(hvd.HorovodInternalError, match="no rank of this job"):
                hvd.broadcast_object(None)

    on_ranks(2, main)


@pytest.mark.slow
def test_a_group_of_small_tensors_that_fills_several_chunks(everywhere):
    def main():
        size, lengths = hvd.size(), [7001 + index for index in range(600)]  # 35 MB
        tensors = [np.arange(length) + 1.0 * hvd.rank() for length in lengths]
        for length, total in zip(lengths, hvd.grouped_allreduce(tensors, op=hvd.Sum), strict=True):
            assert np.array_equal(total, np.arange(length) * size + sum(range(size)))

    everywhere(main)


def test_more_requests_than_one_message_holds(everywhere):
    def main():
        names = [f"{index}{'x' * 5000}" for index in range(300)]
        handles = [hvd.allreduce_async(i, name=name) for i, name in enumerate(names)]
        assert [hvd.synchronize(handle) for handle in handles] == list(range(300))
        assert hvd.allreduce(1, name="y" * 2_000_000) == 1

    everywhere(main)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", pytest.param("gloo", marks=pytest.mark.torch)])
@pytest.mark.exhaustive
def test_tensors_over_2_gib(on_ranks, room, transport):
    def main():
        length, rank = 2**31 + 7, hvd.rank()
        array = np.ones(length, np.uint8)
        array[-1] = 10 + rank
        hvd.allreduce_(array, op=hvd.Sum)
        assert (array[:-1].min(), array[:-1].max(), array[-1]) == (2, 2, 21)
        array[-2] = rank
        assert hvd.broadcast_(array, 1)[-2] == 1
        gathered = hvd.allgather(array[: 1 if rank else length])
        assert (len(gathered), *gathered[-3:]) == (length + 1, 1, 21, 2)

    on_ranks(2, main, transport)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_object_over_2_gib(on_ranks, room):
    def main():
        return len(hvd.broadcast_object(None if hvd.rank() else bytes(2**31)))

    assert on_ranks(2, main) == [2**31] * 2


def test_mismatches_show_every_ranks_view_and_the_job_goes_on(everywhere):
    def main():
        odd = hvd.rank() == 1
        ones = np.ones((2, 3))
        cases = {
            r"\[2, 3\]\n  rank 1 .* \[3, 2\]": lambda: hvd.allreduce(ones.T if odd else ones),
            r"float64.*\n  rank 1 .* int64": lambda: hvd.allreduce(1 if odd else 1.0, name="x"),
            r"Sum.*\n  rank 1 +Max": lambda: hvd.allreduce(1, op=hvd.Max if odd else hvd.Sum),
            r"rank 1 +Average \(prescale 2": lambda: hvd.allreduce(1, prescale_factor=1 + odd),
            r"root rank 0.*\n  rank 1 +root rank 1": lambda: hvd.broadcast(1, int(odd)),
            r"\[\*, 3\]\n  rank 1 .* \[\*, 2\]": lambda: hvd.allgather(ones.T if odd else ones),
            r"rank 1 +int64 \[\*\]": lambda: hvd.alltoall([1 if odd else 1.0] * hvd.size()),
            r"rank 1 .* \[3\]": lambda: hvd.reducescatter(np.ones(2 + odd)),
            r"rank 1 +50 tensors; from number 31 on: float64 \[2\]": lambda: hvd.grouped_allreduce(
                [np.ones(1 + (odd and index == 30)) for index in range(50)]
            ),
        }
        for view, call in cases.items():
            with pytest.raises(hvd.HorovodInternalError, match=view):
                call()
            assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()

    everywhere(main)


def test_bad_arguments_fail_at_submission(on_ranks):
    def main():
        ones = np.ones(4)
        cases = [
            (ValueError, "not supported", lambda: hvd.allreduce(np.array(["a"]))),
            (ValueError, "not supported", lambda: hvd.broadcast(ones.astype(">f4"), 0)),
            (ValueError, "only one of them", lambda: hvd.allreduce(1, average=True, op=hvd.Sum)),
            (ValueError, "by keyword", lambda: hvd.allreduce(1, hvd.Sum)),
            (ValueError, "op must be", lambda: hvd.allreduce(1, op="sum")),
            (ValueError, "Average is not defined for bool", lambda: hvd.allreduce(True)),
            (ValueError, "Max is not defined for complex", lambda: hvd.allreduce(1j, op=hvd.Max)),
            (ValueError, "written to", lambda: hvd.allreduce_([1.0])),
            (ValueError, "root_rank 2", lambda: hvd.broadcast(1, 2)),
            (IndexError, "scalar", lambda: hvd.allgather(1)),
            (hvd.HorovodInternalError, "scalar", lambda: hvd.allgather_async(1)),
            (ValueError, "evenly", lambda: hvd.alltoall(np.ones(3))),
            (ValueError, "2 integers", lambda: hvd.alltoall(ones, [1, 1, 1])),
            (ValueError, "2 integers", lambda: hvd.alltoall(ones, [1.0, 1.0])),
            (ValueError, "negative", lambda: hvd.alltoall(ones, [-1, 1])),
            (ValueError, "more than", lambda: hvd.alltoall(ones, [3, 3])),
            (ValueError, "scalar", lambda: hvd.reducescatter(1.0)),
            (hvd.HorovodInternalError, "Sum and Av", lambda: hvd.reducescatter(ones, op=hvd.Max)),
            (ValueError, "must be a ProcessSet", lambda: hvd.allreduce(1, process_set=[0, 1])),
            (TypeError, "name must be a string", lambda: hvd.allreduce(ones, name=["a"])),
            (TypeError, "name must be a string", lambda: hvd.broadcast(ones, 0, name=b"a")),
            (ValueError, "Handle 99", lambda: hvd.poll(99)),
        ]
        if hvd.rank() == 0:  # alone, so that nothing can have been sent
            for error, text, call in cases:
                with pytest.raises(error, match=text):
                    call()
        assert hvd.allreduce(1, op=hvd.Sum) == 2

    on_ranks(2, main)
