"""Which heads, layers, experts and vocabulary rows a rank gets. Every layout and helper asks here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from math import gcd, isqrt
from typing import Literal, NamedTuple

from neuronpar.errors import LayoutError, counted

KVOrder = Literal["tiled", "blocked"]


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def choices(values: Iterable[object]) -> str:
    """Alternatives for a message: "1, 2 or 4"."""
    *most, last = [str(value) for value in values] or ["nothing"]
    return f"{', '.join(most)} or {last}" if most else last


def block(size: int, parts: int, rank: int) -> range:
    """The `rank`-th of `parts` equal contiguous blocks."""
    return range(rank * (size // parts), (rank + 1) * (size // parts))


def uneven_block(size: int, parts: int, rank: int) -> range:
    """The `rank`-th of `parts` contiguous blocks, of which the first take one each of the remainder."""
    each, rest = divmod(size, parts)
    return range(rank * each + min(rank, rest), (rank + 1) * each + min(rank + 1, rest))


def padded_vocab(vocab: int, tp: int, multiple: int = 128) -> int:
    """Megatron's vocabulary size: the next one that gives each rank a multiple of `multiple` rows."""
    return -(-vocab // (multiple * tp)) * multiple * tp


def smallest_kv_multiplier(kv_heads: int, tp: int) -> int:
    """The fewest copies of each KV head that `tp` ranks can share equally."""
    if kv_heads < 1:
        raise LayoutError(f"the number of KV heads must be positive, not {kv_heads}")
    return tp // gcd(tp, kv_heads)


def kv_multipliers(heads: int, kv_heads: int, tp: int) -> list[int]:
    """Every number of copies of each KV head that Neuron's attention accepts at `tp`."""
    return [m for m in divisors(tp) if kv_heads * m % tp == 0 and heads % (kv_heads * m) == 0]


class KVSlot(NamedTuple):
    """One copy of a KV head, and the query heads that it serves."""

    kv_head: int
    query_heads: range


def kv_slots(heads: int, kv_heads: int, multiplier: int, order: KVOrder = "tiled") -> list[KVSlot]:
    """All copies of the KV heads, in the order in which ranks take equal blocks of them.

    Two heads copied twice lie as 0, 1, 0, 1 when tiled and as 0, 0, 1, 1 when blocked.
    """
    served = heads // (kv_heads * multiplier)
    slots = []
    for slot in range(kv_heads * multiplier):
        copy, kv_head = divmod(slot, kv_heads) if order == "tiled" else divmod(slot, multiplier)[::-1]
        first = (kv_head * multiplier + copy) * served
        slots.append(KVSlot(kv_head, range(first, first + served)))
    return slots


def grouped_qkv_runs(heads: int, kv_heads: int, head_dim: int) -> Iterator[tuple[int, range]]:
    """The rows of Megatron's fused QKV, in order: which of Q (0), K (1) and V (2), and which rows of it."""
    for group in range(kv_heads):
        for part, part_heads in enumerate((heads, kv_heads, kv_heads)):
            yield part, block(part_heads * head_dim, kv_heads, group)


def local_experts(experts: int, ep: int, rank: int) -> range:
    """The global numbers of an expert-parallel rank's experts."""
    if ep < 1 or experts % ep:
        raise LayoutError(
            f"{experts} experts do not divide over ep={ep}; ep can be {choices(divisors(experts))}"
        )
    if not 0 <= rank < ep:
        raise LayoutError(f"expert-parallel rank {rank} does not exist at ep={ep}")
    return block(experts, ep, rank)


def deal_layers(counts: Sequence[Sequence[int]]) -> list[list[range]]:
    """Numbers the layers, given how many each stage has in each of its virtual chunks.

    Chunk 0 of every stage comes before chunk 1 of any. The result is indexed like `counts`.
    """
    pp = len(counts)
    ends = list(accumulate((count for chunk in zip(*counts, strict=True) for count in chunk), initial=0))
    return [[range(ends[i], ends[i + 1]) for i in range(stage, len(ends) - 1, pp)] for stage in range(pp)]


def neuron_stages(layers: int, pp: int, vpp: int = 1) -> list[list[range]]:
    """Each stage's chunks of layers under neuronx-distributed, whose last chunks take the remainder."""
    chunks = pp * vpp
    if chunks > layers:
        raise LayoutError(
            f"{counted(layers, 'layer')} cannot fill pp={pp} with vpp={vpp}; pp * vpp can be at most {layers}"
        )
    each, rest = divmod(layers, chunks)
    return deal_layers(
        [[each + (i >= chunks - rest) for i in range(stage, chunks, pp)] for stage in range(pp)]
    )


def vllm_stages(layers: int, pp: int) -> list[range]:
    """Each stage's layers under vLLM, where the stages just before the last take the remainder."""
    if pp > layers:
        raise LayoutError(f"{counted(layers, 'layer')} cannot fill pp={pp}; pp can be at most {layers}")
    each, rest = divmod(layers, pp)
    return [chunks[0] for chunks in deal_layers([[each + (0 < pp - 1 - i <= rest)] for i in range(pp)])]


def megatron_stages(
    layers: int, pp: int, vpp: int = 1, first: int | None = None, last: int | None = None
) -> list[list[range]]:
    """Each stage's chunks of layers under Megatron, where `first` and `last` fix the end stages' counts."""
    ends = [count for count in (first, last) if count is not None]
    if any(count < 0 for count in ends):
        raise LayoutError(f"a stage cannot have {min(ends)} layers")
    rest, middle = layers - sum(ends), pp - len(ends)
    if middle < 0:
        raise LayoutError(
            f"layer counts for both the first and the last stage need pp of 2 or more, not {pp}"
        )
    if (rest <= 0 or rest % middle) if middle else rest != 0:
        if not ends:
            uneven = ", or give the first or last stage its own number of layers" if pp < layers else ""
            raise LayoutError(
                f"{layers} layers do not divide over pp={pp}; pp can be {choices(divisors(layers))}{uneven}"
            )
        totals = range(layers % middle, layers, middle) if middle else [layers]
        raise LayoutError(
            f"{layers} layers less {sum(ends)} in the end stages leave {rest} for {middle} other stages "
            f"at pp={pp}; together the end stages can have {choices(totals)}"
        )
    counts = [rest // max(middle, 1)] * pp
    if first is not None:
        counts[0] = first
    if last is not None:
        counts[-1] = last
    if any(count % vpp for count in counts):
        raise LayoutError(
            f"stages of {counts} layers do not divide into vpp={vpp} chunks; "
            f"vpp can be {choices(divisors(gcd(*counts)))}"
        )
    return deal_layers([[count // vpp] * vpp for count in counts])
