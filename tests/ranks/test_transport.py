"""The generic all-reduce, and the encoding of its messages."""

import math
import operator
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from trackmetrics.distributed.reduction import ReductionError
from trackmetrics.distributed.serialization import decode_message, encode_message, get_message_length
from trackmetrics.distributed.transport import RankGroup

LARGE_SIZE = 10_003
SCALARS = [None, True, -(2**70), 0.1, -math.inf, math.nan, "", "naïve\x00\ud800", np.float32(0.1), np.int64(3)]
DTYPES = ["?", "u1", "i8", "f2", "f8", ">i4", "U3"]


def generate_value(generator, depth):
    kind = generator.choice(["scalar", "array", *["list", "dict"] * bool(depth)])
    if kind == "scalar":
        return generator.choice(SCALARS)
    if kind == "array":
        shape = generator.choice([(), (0,), (0, 3), (5,), (3, 4)])
        array = np.arange(math.prod(shape)).astype(generator.choice(DTYPES)).reshape(shape)
        return array.T if generator.random() < 0.5 else array
    items = [generate_value(generator, depth - 1) for _ in range(generator.randrange(4))]
    if kind == "dict":
        return dict(zip(["array", "7", "naïve"], items))
    return items


def test_messages_decode_to_equal_values_of_the_same_types():
    generator = random.Random(0)
    for _ in range(300):
        value = generate_value(generator, 3)
        message = encode_message(value)
        assert get_message_length(message) == len(message)
        assert repr(decode_message(message + bytes(5))) == repr(value)


@pytest.mark.parametrize(("extreme", "item_bytes"), [(255, 1), (256, 2), (2**32 - 1, 4), (2**63 - 1, 8), (-1, 8)])
def test_large_integer_arrays_are_sent_in_the_narrowest_exact_dtype(extreme, item_bytes):
    array = np.append(np.zeros(9999, np.int64), extreme)
    decoded = decode_message(message := encode_message(array))
    assert (decoded.dtype, decoded.tolist(), len(message) // 10_000) == (np.int64, array.tolist(), item_bytes)


@pytest.mark.parametrize(("last", "item_bytes"), [(0.5, 4), (-math.inf, 4), (0.1, 8), (1e300, 8), (math.nan, 8)])
def test_large_float_arrays_are_sent_as_float32_only_if_that_is_exact(last, item_bytes):
    array = np.append(np.ones(9999), last)
    decoded = decode_message(message := encode_message(array))
    assert (decoded.tobytes(), len(message) // 10_000) == (array.tobytes(), item_bytes)


def test_a_meter_key_is_never_read_as_an_array_description():
    value = {"": {"": np.arange(3.0)}, "nested": {"": 0.5}}
    assert repr(decode_message(encode_message(value))) == repr(value)


@pytest.mark.parametrize("value", [{1, 2}, np.array([None]), torch.ones(1), len])
def test_values_that_would_need_pickle_are_rejected(value):
    with pytest.raises(TypeError, match="cannot send"):
        encode_message({"key": value})


def generate_sums(rank):
    generator = np.random.default_rng(rank)
    sums = {"float": generator.normal(size=5), "large_float": generator.normal(size=(LARGE_SIZE, 2))}
    sums |= {"integer": np.full(2, 2**55 + 1), "large_integer": np.full(LARGE_SIZE, 2**55 + 1)}
    for name, size in [("mixed", 3), ("large_mixed", LARGE_SIZE)]:
        sums[name] = np.full(size, 0.5 if rank == 1 else 1)
        sums[f"{name}_on_rank_{rank}"] = np.arange(size)
    return dict(sorted(sums.items(), reverse=rank % 2))


def reduce_after_random_delay(rank, size, seed):
    time.sleep(random.Random(f"{seed} {rank}").random() / 20)
    return RankGroup().all_reduce(generate_sums(rank), [rank], operator.add)


@pytest.mark.parametrize("size", [2, 3, 4, 7])
def test_results_are_in_rank_order_and_bit_identical_on_all_ranks_and_runs(jobs, size):
    results = [result for seed in range(3) for result in jobs(size).run(reduce_after_random_delay, seed)]
    addends = [generate_sums(rank) for rank in range(size)]
    expected = {key: sum(sums[key] for sums in addends if key in sums) for addend in addends for key in addend}
    for totals, ranks in results:
        assert ranks == list(range(size))
        assert totals.keys() == expected.keys()
        for key, total in totals.items():
            assert (total.dtype, total.tobytes()) == (expected[key].dtype, results[0][0][key].tobytes())
            assert np.allclose(total, expected[key], 0, 1e-12) if "float" in key else (total == expected[key]).all()


def exchange_varying_sizes(rank, size):
    generator = random.Random(0)
    for _ in range(60):
        lengths = [int(2 ** generator.uniform(0, 20)) for _ in range(size)]
        _, arrays = RankGroup().all_reduce({}, [np.full(lengths[rank], rank, np.uint8)], operator.add)
        assert [(len(array), array.min(), array.max()) for array in arrays] == [
            (length, index, index) for index, length in enumerate(lengths)
        ]


def test_message_sizes_may_vary_by_rank_and_call(job):
    job.run(exchange_varying_sizes)


def fail_in_one_merge(rank, size):
    def merge(left, right):
        if right == [size - 1]:
            raise ValueError("the last rank is invalid")
        return left + right

    with pytest.raises(ReductionError, match="the last rank is invalid"):
        RankGroup().all_reduce({}, [rank], merge)
    with pytest.raises(ReductionError, match="'counts' has shape"):
        RankGroup().all_reduce({"counts": np.ones(2 if rank else 1)}, 0, max)
    return RankGroup().all_reduce({}, rank, max)[1]


@pytest.mark.parametrize("size", [2, 7])
def test_a_merge_error_is_raised_on_all_ranks_and_the_next_call_works(jobs, size):
    assert jobs(size).run(fail_in_one_merge) == [size - 1] * size


def reduce_beside_gradients(rank, size):
    with ThreadPoolExecutor(1) as executor:
        futures, gradients = [], []
        for step in range(30):
            futures.append(executor.submit(RankGroup().all_reduce, {}, step, operator.add))
            gradients.append(torch.tensor([1.0]))
            dist.all_reduce(gradients[-1])
    return [future.result()[1] for future in futures], torch.cat(gradients).tolist()


def test_a_background_thread_never_pairs_with_the_default_group(job):
    expected = [step * job.size for step in range(30)], [job.size] * 30
    assert job.run(reduce_beside_gradients) == [expected] * job.size
