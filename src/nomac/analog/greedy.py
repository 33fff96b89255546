"""`greedy`: tile by tile, tighten the range while the end-to-end metric improves, then keep the last good one.

It needs only forward passes, so it works with any metric and on a real chip.
"""

import math
import statistics
from collections.abc import Callable
from contextlib import nullcontext

from nomac.analog.bench import Bench
from nomac.analog.layer import AnalogLayer
from nomac.analog.rules import RangeRule
from nomac.analog.search import Judge, searching, set_noise
from nomac.analog.tiling import Tile
from nomac.network.job import Job
from nomac.network.matrix import converted_layers
from nomac.network.replay import Replay
from nomac.network.statistics import observing
from nomac.progress import track
from nomac.settings import AnalogSettings

# On a chip, a gain must be this many standard errors.
_SIGNIFICANCE = 2.0

Scores = list[float]


def greedy(job: Job, judge: Judge, settings: AnalogSettings, rule: str | None, bench: Bench | None) -> list[float]:
    """Search every tile's range. Returns the score at the start and after each layer.

    With a `rule`, each layer's ranges start anew from what the finished layers before it now give it.
    """
    layers = converted_layers(job.model)
    history: list[float] = []
    with searching(layers.values(), settings.seed):
        # The replay's trial runs need repeatable noise, so they come before the chip takes over.
        replay = Replay(
            job.model, judge.batches, job.layers, lambda batch: set_noise(layers.values(), batch), job.ranks
        )

        def measure() -> Scores:
            return [judge(replay.finish()) for _ in range(bench.repeats if bench else 1)]

        order = (layers[name] for stage in replay for names in stage for name in names)
        with bench.running(layers.values(), job.record.notes) if bench else nullcontext():
            scores: Scores = []
            for layer in track(order, "Searching ranges", len(layers)):
                if not (tiles := [tile for tile in layer.tiles if not (bench and bench.restore(layer, tile))]):
                    continue
                if bench or not scores:
                    scores = measure()
                history = history or [statistics.fmean(scores)]
                if rule and tiles == layer.tiles and _resample(replay, RangeRule(layer, rule, settings, job.ranks)):
                    scores = measure()
                for tile in tiles:
                    scores = _tighten(layer, tile, scores, measure, settings)
                    if bench:
                        bench.finish(layer, tile)
                history.append(statistics.fmean(scores))
    return history


def _tighten(
    layer: AnalogLayer, tile: Tile, scores: Scores, measure: Callable[[], Scores], settings: AnalogSettings
) -> Scores:
    alpha = layer.input_range[tile.row, tile.column].item()
    try:
        for _ in range(settings.max_steps):
            layer.input_range[tile.row, tile.column] = alpha * settings.step
            if not _better(tighter := measure(), scores):
                break
            alpha, scores = alpha * settings.step, tighter
    finally:
        layer.input_range[tile.row, tile.column] = alpha
    # Noisy scores that won a comparison are luckier than most, and would make later gains look smaller.
    return scores if len(scores) == 1 else measure()


def _resample(replay: Replay, rule: RangeRule) -> bool:
    """Apply the rule to the layer's present inputs, and say whether that changed a range."""
    before = rule.layer.input_range.clone()
    with observing(replay, {rule.layer.name: rule}):
        replay.rehearse()
    rule.merge()
    if rule.reached:
        rule.apply()
    return not before.equal(rule.layer.input_range)


def _better(new: Scores, old: Scores) -> bool:
    gain = statistics.fmean(old) - statistics.fmean(new)
    if len(new) == 1 or not math.isfinite(gain):
        return gain > 0
    return gain > _SIGNIFICANCE * math.sqrt((statistics.variance(new) + statistics.variance(old)) / len(new))
