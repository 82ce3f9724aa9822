"""The array kernels beside torch, NumPy, memcpy, hand-written copy loops and xxHash.

Every time is the best of several runs, taken in turns with its peer. It includes allocating and freeing the
result, where there is one. torch and neuronpar get the same tensors and the same number of threads. Beside
NumPy, which has one thread, neuronpar gets NumPy's arrays and one thread.
"""

import ctypes
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

import neuronpar as npar
from benchmarks.figures import Figure, table
from benchmarks.process import compiled
from neuronpar import dtypes
from neuronpar.ops import dequantize
from neuronpar.ops.tensors import empty, same_bytes

PARTS = 8
PAGE = 4096
LOOPS = ("memcpy", "streaming", "streaming_with_prefetch", "streaming_four_pages", "string_move")
PER_SECOND = {"ms": 1e3, "us": 1e6}
Call = Callable[[], Any]


class Size(NamedTuple):
    name: str
    shape: tuple[int, int]  # of bf16 elements
    unit: str
    calls: int  # per run
    runs: int


SMALL = Size("4 kB", (32, 64), "us", 500, 9)
MEDIUM = (
    Size("64 kB", (128, 256), "us", 200, 9),
    Size("256 kB", (256, 512), "us", 200, 9),
    Size("1 MB", (512, 1024), "us", 100, 9),
    Size("8 MB", (2048, 2048), "us", 20, 7),
)
LARGE = Size("176 MB", (7168, 12288), "ms", 1, 7)


class Operation(NamedTuple):
    name: str
    ours: Call
    torch: Call
    ours_on_arrays: Call
    numpy: Call


def best_times(size: Size, *calls: Call) -> list[float]:
    def timed(call: Call) -> float:
        time.sleep(0.02)  # the other side's threads spin for a while after their work
        return timeit(call, number=size.calls)

    runs = [list(map(timed, calls)) for _ in range(size.runs)]
    return [min(times) / size.calls * PER_SECOND[size.unit] for times in zip(*runs, strict=True)]


def as_numpy(x: torch.Tensor) -> np.ndarray:
    return x.view(torch.uint8).numpy().view(dtypes.parse(x.dtype).numpy())


def weights(shape: tuple[int, int]) -> torch.Tensor:
    return torch.randn(shape[0] // PARTS, shape[1]).bfloat16().repeat(PARTS, 1)


def cast(x: torch.Tensor, source: dtypes.DType, target: dtypes.DType) -> Operation:
    x, dtype = x.to(getattr(torch, source.name)), getattr(torch, target.name)
    array, array_dtype = as_numpy(x), target.numpy()
    return Operation(
        f"cast {source} to {target}",
        lambda: npar.copy(torch.empty_like(x, dtype=dtype), x),
        lambda: x.to(dtype),
        lambda: npar.copy(np.empty(array.shape, array_dtype), array),
        lambda: array.astype(array_dtype),
    )


def cuts(x: torch.Tensor, axis: int, name: str) -> Iterator[Operation]:
    array, whole = as_numpy(x), torch.zeros_like(x)
    shards = [part.clone(memory_format=torch.contiguous_format) for part in x.chunk(PARTS, axis)]
    arrays, whole_array = [as_numpy(part) for part in shards], as_numpy(whole)
    yield Operation(
        f"shard {name}",
        lambda: npar.shard(x, PARTS, axis),
        lambda: [part.clone(memory_format=torch.contiguous_format) for part in x.chunk(PARTS, axis)],
        lambda: npar.shard(array, PARTS, axis),
        lambda: [part.copy() for part in np.split(array, PARTS, axis)],
    )
    yield Operation(
        f"unshard {name}",
        lambda: npar.unshard(shards, axis),
        lambda: torch.cat(shards, axis),
        lambda: npar.unshard(arrays, axis),
        lambda: np.concatenate(arrays, axis),
    )
    if axis == 1:
        yield Operation(
            f"shard {name}, out=",
            lambda: npar.shard(x, PARTS, axis, out=shards),
            lambda: [dst.copy_(src) for dst, src in zip(shards, x.chunk(PARTS, axis), strict=True)],
            lambda: npar.shard(array, PARTS, axis, out=arrays),
            lambda: list(map(np.copyto, arrays, np.split(array, PARTS, axis))),
        )
        yield Operation(
            f"unshard {name}, out=",
            lambda: npar.unshard(shards, axis, out=whole),
            lambda: torch.cat(shards, axis, out=whole),
            lambda: npar.unshard(arrays, axis, out=whole_array),
            lambda: np.concatenate(arrays, axis, out=whole_array),
        )


def operations(x: torch.Tensor) -> Iterator[Operation]:
    yield from cuts(x, 0, "rows")
    yield from cuts(x, 1, "columns")
    array = as_numpy(x)
    yield Operation(
        "transpose",
        lambda: npar.shard_of(x.T, 1, 0),
        lambda: x.T.contiguous(),
        lambda: npar.shard_of(array.T, 1, 0),
        lambda: array.T.copy(),
    )
    yield cast(x, dtypes.FLOAT32, dtypes.BFLOAT16)
    yield cast(x, dtypes.BFLOAT16, dtypes.FLOAT32)
    yield cast(x, dtypes.BFLOAT16, dtypes.FLOAT16)


def check(name: str, ours: Any, theirs: Any) -> None:
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
    if not all(same_bytes(a, b) for a, b in pairs):
        raise AssertionError(f"{name}: the result differs from torch's")


def beside_torch(size: Size, x: torch.Tensor) -> Iterator[Figure]:
    speedups = []
    for operation in operations(x):
        name = f"{operation.name}, {size.name}"
        check(name, operation.ours(), operation.torch())
        ours, theirs = best_times(size, operation.ours, operation.torch)
        npar.set_num_threads(1)
        on_arrays, numpy = best_times(
            size._replace(runs=2) if size == LARGE else size, operation.ours_on_arrays, operation.numpy
        )
        npar.set_num_threads(None)
        speedups.append(theirs / ours)
        goal = () if size == SMALL else ("no slower", ours <= theirs)
        yield Figure(name, ours, size.unit, "torch", theirs, *goal)
        yield Figure(f"{name}, on arrays, 1 thread", on_arrays, size.unit, "NumPy", numpy)
    if size == LARGE:
        mean = geometric_mean(speedups)
        name = f"speed over torch at {size.name}, geometric mean, {npar.get_num_threads()} threads each"
        yield Figure(name, mean, "x", target="at least 3x", met=mean >= 3)


def beside_memcpy(size: Size, x: torch.Tensor) -> Iterator[Figure]:
    out = torch.zeros_like(x)
    memcpy = partial(ctypes.memmove, out.data_ptr(), x.data_ptr(), x.nbytes)
    ours, theirs, plain = best_times(size, lambda: npar.copy(out, x), lambda: out.copy_(x), memcpy)
    yield Figure(f"copy, {size.name}", ours, size.unit, "torch", theirs)
    yield Figure(f"copy, {size.name}", ours, size.unit, "memcpy (1 thread, through ctypes)", plain)


def beside_xxhash(size: Size, x: torch.Tensor) -> Iterator[Figure]:
    threads, raw = npar.get_num_threads(), x.view(torch.uint8).numpy()
    for count in sorted({1, threads}) if size == LARGE else [1]:
        npar.set_num_threads(count)
        ours, theirs = best_times(size, lambda: npar.fingerprint(x), lambda: xxhash.xxh3_64_intdigest(raw))
        name = f"fingerprint, {size.name}, {count} thread{'s' * (count > 1)}"
        yield Figure(
            name, ours, size.unit, "xxh3_64 (1 thread)", theirs, "no slower than xxh3_64", ours <= theirs
        )
    npar.set_num_threads(None)


def beside_torchs_dequantize(x: torch.Tensor) -> Iterator[Figure]:
    weight = x.to(torch.float8_e4m3fn)
    scales = torch.rand(x.shape[0] // 128, x.shape[1] // 128)
    expanded = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    calls = (lambda: dequantize(weight, scales), lambda: (weight.float() * expanded).to(torch.bfloat16))
    check("dequantize", *(call() for call in calls))
    ours, theirs = best_times(LARGE._replace(runs=3), *calls)
    name, peer = f"dequantize FP8 to {LARGE.name} of bfloat16, 1 thread", "torch, scales already expanded"
    yield Figure(name, ours, "ms", peer, theirs, "at least 5x torch's speed", theirs >= 5 * ours)


def beside_copy_loops(x: torch.Tensor) -> Iterator[Figure]:
    """Each copy beside the best loop on the same buffers. For a cast, the loop's time is scaled by the bytes
    that the cast reads and writes. That flatters the loop where writes are dearer than reads, so the widening
    cast is also timed beside a loop that only writes."""
    library, threads = (
        ctypes.CDLL(compiled("copy_loops.c", "-march=native", "-shared", "-fPIC")),
        npar.get_num_threads(),
    )
    share = x.nbytes // threads // (4 * PAGE) * (4 * PAGE)
    buffers = [empty([2 * x.nbytes + PAGE], dtypes.UINT8, "torch").zero_() for _ in range(2)]
    dst, src = (buffer[-buffer.data_ptr() % PAGE :] for buffer in buffers)

    def copy_share(loop: Any, share: int, thread: int) -> None:
        addresses = (ctypes.c_void_p(side.data_ptr() + thread * share) for side in (dst, src))
        loop(*addresses, ctypes.c_size_t(share))

    def run(loop: Any, share: int) -> None:
        others = [pool.submit(copy_share, loop, share, thread) for thread in range(1, threads)]
        copy_share(loop, share, 0)
        for other in others:
            other.result()

    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    with ThreadPoolExecutor(threads) as pool:
        loops = [partial(run, library[f"by_{name}"], share) for name in LOOPS]
        for source, target in ((bf16, bf16), (fp32, bf16), (bf16, fp32), (bf16, fp16)):
            a, b = dst.view(target)[: x.numel()], src.view(source)[: x.numel()].copy_(x.view(-1))
            ours, *theirs = best_times(LARGE, partial(npar.copy, a, b), *loops)
            best, loop = min(zip(theirs, LOOPS, strict=True))
            best *= (a.nbytes + b.nbytes) / (2 * share * threads)
            name = f"copy {dtypes.parse(source)} into {dtypes.parse(target)}, {LARGE.name}"
            peer = f"best loop ({loop.replace('_', ' ')}, {threads} threads), as many bytes"
            yield Figure(name, ours, "ms", peer, best, "at least 90% of its speed", best >= 0.9 * ours)
            if a.nbytes > b.nbytes:
                fill = partial(run, library.fill_by_streaming, 2 * share)
                ours, floor = best_times(LARGE, partial(npar.copy, a, b), fill)
                yield Figure(name, ours, "ms", f"writing the result alone, {threads} threads", floor)


def measure() -> list[Figure]:
    torch.set_num_threads(npar.get_num_threads())
    figures: list[Figure] = []
    for size in (SMALL, *MEDIUM, LARGE):
        x = weights(size.shape)
        figures += [*beside_torch(size, x), *beside_memcpy(size, x), *beside_xxhash(size, x)]
    return [*figures, *beside_copy_loops(x), *beside_torchs_dequantize(x)]


if __name__ == "__main__":
    print(table(measure()))
