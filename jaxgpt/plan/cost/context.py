"""What context parallelism adds to a layer's two passes: transfers, copies and memory. It follows kernels/."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxgpt.kernels.all_to_all import groups_each
from jaxgpt.kernels.attention import AttentionCost
from jaxgpt.model.recompute import KEPT
from jaxgpt.model.trace import AttentionCall
from jaxgpt.plan.cost.shard import DeviceShard

FORWARD_PRODUCTS, BACKWARD_PRODUCTS = 2, 5
_KERNELS_FOR_A_HOP = 5


class Transfer(NamedTuple):
    collective: str
    size: float
    times: int
    beside: AttentionCost | None = None
    """The kernel's call that it can hide behind."""
    products: int = 0
    """Of that call."""


@dataclass
class Overhead:
    transfers: list[Transfer] = field(default_factory=list)
    kernels: int = 0
    moved_bytes: float = 0
    """Read and written in the device's own memory."""
    kept_bytes: float = 0
    working_bytes: float = 0
    """All that attention's backward pass holds. By then the MLP's values are gone."""


@functools.lru_cache(64)
def context_overhead(shard: DeviceShard) -> Overhead:
    total = Overhead()
    if shard.sharers < shard.context.degree:
        _add_whole_rows(total, shard)
    elif shard.sharers > 1:
        for call in shard.forward.attention:
            _METHODS[shard.context.method](total, shard, call)
    return total


def forward_passes(shard: DeviceShard) -> int:
    """Of attention."""
    return 1 if "attention" in KEPT[shard.strategy.recompute] else 2


def _add_ring(total: Overhead, shard: DeviceShard, call: AttentionCall) -> None:
    width, forward, hops = shard.width, forward_passes(shard), shard.kernel_costs(call)
    if not (moves := sum(count for _, count in hops) - 1):
        return
    queries, visitors = (shard.tokens * heads * call.spec.head_size for heads in (call.heads, 2 * call.groups))
    for number, (cost, count) in enumerate(hops):
        # Keys and values leave during every hop but the last, and their fp32 gradients during all but the first.
        is_first, is_last = number == 0, number == len(hops) - 1
        total.transfers.append(Transfer("send", width * visitors, forward * (count - is_last), cost, FORWARD_PRODUCTS))
        sizes = {width: is_first, 4: is_last} if width != 4 else {4: is_first + is_last}
        for size, times in (*sizes.items(), (width + 4, count - is_first - is_last)):
            total.transfers.append(Transfer("send", size * visitors, times, cost, BACKWARD_PRODUCTS))
    total.transfers.append(Transfer("send", width * visitors, 1))  # the gradients go home
    # A hop shifts the queries, and backward the output and its gradient too. It adds its results to fp32 sums.
    shift, add = 2 * width, width + 8
    total.moved_bytes += moves * (queries * ((forward + 3) * shift + (forward + 1) * add) + visitors * add)
    total.kernels += moves * (forward + 1) * _KERNELS_FOR_A_HOP
    # Inputs, output and a hop's gradients; three shifted copies and dq's sum; visitors here, in transit and copied.
    working = width * (3 * queries + 2 * visitors) + queries * (3 * width + 4) + 3 * visitors * (width + 4)
    total.working_bytes = max(total.working_bytes, working)


def _add_all_to_all(total: Overhead, shard: DeviceShard, call: AttentionCall) -> None:
    degree, forward = shard.context.degree, forward_passes(shard)
    head = shard.width * shard.tokens * call.spec.head_size
    groups = degree * groups_each(call.groups, degree)
    # The output is kept as the kernel gave it, so the backward pass always fetches it again for its projection.
    for size, count in ((call.heads * head, (forward + 1) + 3), (groups * head, 2 * (forward + 1))):
        total.transfers.append(Transfer("all_to_all", size, count))
        total.moved_bytes += 4 * size * count  # a transpose on either side
        total.kernels += 2 * count
    repeated = 2 * (groups - call.groups) * head
    total.kept_bytes += repeated * ("qkv" in KEPT[shard.strategy.recompute])
    total.working_bytes = max(total.working_bytes, (5 * call.heads + 6 * groups) * head)


def _add_whole_rows(total: Overhead, shard: DeviceShard) -> None:
    """The input is kept as it came, and gathered for each pass."""
    own = shard.residual_bytes * (shard.strategy.tensor if shard.strategy.sequence else 1)
    whole = own * shard.context.degree
    total.transfers += [Transfer("all_gather", whole, 2), Transfer("reduce_scatter", whole, 1)]
    total.moved_bytes += 8 * whole
    total.kept_bytes -= shard.residual_bytes * (shard.context.degree - 1)


_METHODS = {"ring": _add_ring, "all_to_all": _add_all_to_all}
