"""Random strategies and parameters, for tests of what must hold for all of them."""

import itertools

from jaxgpt.errors import divisors
from jaxgpt.parallel.declaration import Declaration
from jaxgpt.parallel.sbp import B, P, Placement, S
from jaxgpt.parallel.strategy import LayerStrategy, Strategy


def random_layer(draw, devices):
    return LayerStrategy(draw.choice(divisors(devices)), draw.random() < 0.3, draw.random() < 0.5, draw.randrange(4))


def random_strategy(draw, devices, period=1, most_periods=3):
    """Every chunk starts a period, and the last may end within one. Chunks share the strategy of each place."""
    stages = draw.choice([count for count in divisors(devices) if count <= 4])
    chunks = stages * draw.randint(1, 2) if stages > 1 else 1
    counts = [period * draw.randint(1, most_periods) for _ in range(chunks - 1)]
    counts.append(draw.randint(1, period * most_periods))
    places = [random_layer(draw, devices // stages)]
    while len(places) < max(counts):
        places.append(places[-1] if draw.random() < 0.7 else random_layer(draw, devices // stages))
    layers = tuple(itertools.chain.from_iterable(places[:count] for count in counts))
    return Strategy(devices, layers, places[0], devices, 1, tuple(counts), stages)


def random_declaration(draw, multiple=1):
    """Its sizes divide evenly only by chance, but a split dimension is a `multiple`."""
    shape = [draw.randint(1, 9) for _ in range(draw.randint(0, 3))]
    if shape and draw.random() < 0.6:
        shape[split := draw.randrange(len(shape))] *= multiple
        return Declaration(tuple(shape), "matrix", Placement(tensor=S(split)), Placement(), False)
    return Declaration(tuple(shape), "matrix", Placement(), Placement(tensor=draw.choice([B, P])), False)
