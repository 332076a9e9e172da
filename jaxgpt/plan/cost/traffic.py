"""Seconds that the step's collectives take."""

import math

from jaxgpt.cluster.profile import Group, Links
from jaxgpt.parallel.strategy import LayerStrategy
from jaxgpt.plan.cost.share import Share


class Traffic(Links):
    def tensor(self, share: Share, sums: int, copies: int, regathers: int = 0) -> float:
        """Passes that sum a branch's parts or its gradient's, and that hand out its input or its gradient."""
        size, group, pieces = share.branch_bytes, tensor_group(share.strategy, share.data), share.pieces
        if not share.strategy.sequence:
            return sums * self.seconds("all_reduce", size, group, pieces)
        gathers = (copies + regathers) * self.seconds("all_gather", size, group, pieces)
        return gathers + sums * self.seconds("reduce_scatter", size, group, pieces)

    def each_micro_batch(self, share: Share, parameters: int, gathers: int, calls: int) -> float:
        """ZeRO-2 scatters each fp32 gradient, and ZeRO-3 also gathers the weights for each use."""
        if share.zero < 2:
            return 0.0
        group = data_group(share.strategy, share.data)
        gather = self.seconds("all_gather", share.width * parameters, group, calls) if share.zero == 3 else 0.0
        return gathers * gather + self.seconds("reduce_scatter", 4 * parameters, group, calls)

    def each_step(self, share: Share, matrices: int, vectors: int, calls: int) -> float:
        """Before the first micro-batch and after the last, with nothing to hide behind."""
        group = data_group(share.strategy, share.data)
        seconds = self.seconds("all_reduce", 4 * (vectors + (matrices if share.zero == 0 else 0)), group, calls)
        if share.zero == 1:
            seconds += self.seconds("reduce_scatter", 4 * matrices, group, calls)
        if share.zero in (1, 2):
            seconds += self.seconds("all_gather", share.width * matrices, group, calls)
        return seconds

    def switch(self, first: Share, second: Share) -> tuple[float, float]:
        """Seconds to hand the residual stream to another layout and its gradient back, and the bytes in transit."""
        a, b = first.strategy, second.strategy
        if (a.tensor, a.strided, a.sequence) == (b.tensor, b.strided, b.sequence):
            return 0.0, 0.0
        devices = first.data * a.tensor
        splits = [devices if share.strategy.sequence else share.data for share in (first, second)]
        strided = a.strided or b.strided
        if not strided and splits == [devices, devices]:  # an all-to-all
            size = first.residual_bytes
            return 2 * self.seconds("all_gather", size, Group(max(a.tensor, b.tensor))), 2 * size
        # Each side gathers until only the outer axes that both give to data still split the rows.
        alike = not strided or (a.tensor, a.strided) == (b.tensor, b.strided)
        common = math.gcd(first.data, second.data) if alike else 1
        size = first.residual_bytes * splits[0] // common
        return sum(self.seconds("all_gather", size, Group(split // common)) for split in splits), 2 * size


def tensor_group(strategy: LayerStrategy, data: int) -> Group:
    return Group(strategy.tensor, data if strategy.strided else 1)


def data_group(strategy: LayerStrategy, data: int) -> Group:
    return Group(data, 1 if strategy.strided else strategy.tensor)
