"""Every global strategy of a space, each with a knapsack over its layers, solved by promise until none can win."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxgpt.parallel.strategy import LayerStrategy, Strategy
from jaxgpt.plan.cost.model import Cost, CostModel
from jaxgpt.plan.cost.shard import DeviceShard
from jaxgpt.plan.cost.step import Estimate, GlobalStrategy, Step, estimate
from jaxgpt.plan.search.knapsack import Costs, Floor, Knapsack
from jaxgpt.plan.search.space import Space


class Search:
    """Prices a space once, and then answers for any budget."""

    def __init__(self, cost_model: CostModel, space: Space) -> None:
        self.cost_model, self.space = cost_model, space
        menu = functools.cache(functools.partial(_Menu, cost_model, space))
        outlines = space.outlines(cost_model.config.model, cost_model.hardware.devices)
        menus = ((outline, menu(outline.pipeline, outline.rows, outline.domino)) for outline in outlines)
        self._problems = [
            _Problem(Step(cost_model, outline), menu) for outline, menu in menus if menu.layers and menu.vocabularies
        ]

    def least_bytes(self) -> float:
        """The smallest budget that any plan fits. Infinite if the space holds no plan at all."""
        least = math.inf
        for problem in sorted(self._problems, key=_Problem.bytes_floor):
            if problem.bytes_floor() < least:
                least = min(least, problem.least_bytes())
        return least

    def best(self, budget: float, count: int = 1) -> list[Estimate]:
        """By samples a second: the best plan for each batch, micro-batch count and pipeline degree, up to `count`."""
        floors = [problem.floor(budget) / problem.outline.global_batch_size for problem in self._problems]
        found: dict[tuple[int, ...], tuple[float, Strategy]] = {}
        for number in np.argsort(floors, kind="stable"):
            leaders = sorted(seconds for seconds, _ in found.values())
            to_beat = leaders[count - 1] if len(leaders) >= count else math.inf
            if floors[number] >= to_beat:
                break
            problem = self._problems[number]
            kind, batch = problem.outline[:3], problem.outline.global_batch_size
            to_beat = min(to_beat, found[kind][0]) if kind in found else to_beat
            if floors[number] < to_beat and (answer := problem.solve(budget, self.space.most_runs, to_beat * batch)):
                found[kind] = (answer[0] / batch, answer[1])
        ranked = sorted(found.values(), key=lambda pair: pair[0])[:count]
        return [estimate(self.cost_model, strategy) for _, strategy in ranked]


class _Menu:
    """What layers and the vocabulary can do with one size of stage and micro-batch, and what each way costs."""

    def __init__(self, cost_model: CostModel, space: Space, stages: int, rows: int, domino: int) -> None:
        model, devices = cost_model.config.model, cost_model.hardware.devices // stages
        self._traffic = cost_model.traffic
        layers = space.layers(model, devices, rows, domino)
        self.layers = [cost_model.shard(layer, devices, rows, domino, stages) for layer in layers]
        self.vocabularies = [
            cost_model.shard(s, devices, rows) for s in space.vocabularies(model, devices, rows) if self.layers
        ]
        if self.vocabularies:
            self.layer_costs = Cost(*np.array([cost_model.period(shard) for shard in self.layers]).T)
            self.vocabulary_costs = Cost(
                *np.array([cost_model.vocabulary(shard, stages) for shard in self.vocabularies]).T
            )

    @functools.cached_property
    def layouts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The layout's number for each vocabulary and each layer, and [from, to, (seconds, bytes)] of a switch."""

        def layout(shard: DeviceShard) -> tuple:
            return shard.strategy.tensor, shard.strategy.strided, shard.strategy.sequence

        examples = {layout(shard): shard for shard in (*self.vocabularies, *self.layers)}
        numbers = {key: number for number, key in enumerate(examples)}
        vocabularies, layers = (
            np.array([numbers[layout(shard)] for shard in group]) for group in (self.vocabularies, self.layers)
        )
        return (
            vocabularies,
            layers,
            np.array([[self._traffic.switch(a, b) for b in examples.values()] for a in examples.values()]),
        )


class _Problem:
    def __init__(self, step: Step, menu: _Menu) -> None:
        self.step, self.outline, self.menu = step, step.outline, menu
        self.period = len(step.cost_model.gpt.pattern)
        self.places = -(-step.places // self.period)  # an option lays out a whole period
        layers, vocabularies = menu.layer_costs, menu.vocabulary_costs
        self.options = Costs(step.layer_seconds(layers), step.layer_bytes(layers), layers.working)
        self.run_seconds = step.run_seconds(layers.run_start)
        self.starts = Costs(
            step.vocabulary_seconds(vocabularies), vocabularies.held + vocabularies.kept, vocabularies.working
        )

    def floor(self, budget: float) -> float:
        if self.bytes_floor() > budget:
            return math.inf
        floor = Floor(self.options, self.run_seconds, self.places)
        return float(floor(self.starts, self.places, budget).min())

    def bytes_floor(self) -> float:
        return self.starts.lasting.min() + self.places * self.options.lasting.min()

    def least_bytes(self) -> float:
        """Some uniform plan always needs the least."""
        knapsack, _, _ = self._knapsack(math.inf)
        start, option = np.ix_(*map(range, knapsack.enter.seconds.shape))
        whole = knapsack.starts.at(start).plus(knapsack.enter).plus(knapsack.options.at(option), self.places)
        return float((whole.lasting + whole.working).min())

    def solve(self, budget: float, most_runs: int, below: float) -> tuple[float, Strategy] | None:
        knapsack, vocabularies, layers = self._knapsack(budget)
        if (choice := knapsack.solve(most_runs, below)) is None:
            return None
        places = [layers[option] for option in choice.options for _ in range(self.period)]
        outline = self.outline if any(layer.tensor > 1 for layer in places) else self.outline._replace(domino=1)
        return choice.seconds, _strategy(
            outline, self.step.cost_model.hardware.devices, places, vocabularies[choice.start]
        )

    def _knapsack(self, budget: float) -> tuple[Knapsack, list[LayerStrategy], list[LayerStrategy]]:
        step, menu, is_flat = self.step, self.menu, self.outline.pipeline == 1
        vocabulary_layouts, layer_layouts, switches = menu.layouts
        vocabularies, layers = (
            _undominated(self.starts, vocabulary_layouts),
            _undominated([*self.options, self.run_seconds], layer_layouts),
        )

        def moves(
            sources: np.ndarray, times: float, seconds: np.ndarray | float = 0, held: np.ndarray | float = 0
        ) -> Costs:
            each, working = np.moveaxis(switches[np.ix_(sources, layer_layouts[layers])], -1, 0)
            return Costs(times * each + seconds, np.zeros_like(each) + held, working)

        sends, buffers = np.array([step.pipeline_buffers(menu.layers[number]) for number in layers]).T
        knapsack = Knapsack(
            starts=self.starts.at(vocabularies),
            options=self.options.at(layers),
            run_seconds=self.run_seconds[layers],
            enter=moves(vocabulary_layouts[vocabularies], step.end_moves * (1 if is_flat else 2), sends, buffers),
            change=moves(layer_layouts[layers], step.passes, step.new_loop_seconds),
            close=moves(vocabulary_layouts[vocabularies], step.end_moves)
            if is_flat
            else moves(layer_layouts[layers], step.passes),
            closes_on_start=is_flat,
            places=self.places,
            budget=budget,
        )
        return (
            knapsack,
            [menu.vocabularies[n].strategy for n in vocabularies],
            [menu.layers[n].strategy for n in layers],
        )


def _undominated(costs: Sequence[np.ndarray], layouts: np.ndarray) -> np.ndarray:
    """Leave out each option that another of the same layout matches or beats in every way."""
    values = np.array(costs)
    as_good = (values[:, :, None] <= values[:, None, :]).all(axis=0) & (layouts[:, None] == layouts)
    beats = as_good & (~as_good.T | np.triu(as_good, 1))  # of equals, the first stays
    return np.flatnonzero(~beats.any(axis=0))


def _strategy(
    outline: GlobalStrategy, devices: int, places: Sequence[LayerStrategy], vocabulary: LayerStrategy
) -> Strategy:
    layers = tuple(layer for count in outline.stage_layers for layer in places[:count])
    return Strategy(devices=devices, layers=layers, vocabulary=vocabulary, **outline._asdict())
