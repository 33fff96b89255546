"""`greedy`: tile by tile, tighten the range while the end-to-end metric improves, then keep the last good one.

It needs only forward passes, so it works with any metric and on a real chip.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from nomac.analog.chip.bench import Bench
from nomac.analog.layer import AnalogLayer
from nomac.analog.ranges.judge import Judge, reads_hidden
from nomac.analog.ranges.rules import RangeRule
from nomac.analog.ranges.search import searching, set_noise
from nomac.analog.simulator.tiling import Tile
from nomac.data.batches import regroup, spread
from nomac.fit.job import Job
from nomac.fit.replay import Replay
from nomac.fit.statistics import observing
from nomac.model.matrix import converted_layers
from nomac.progress import track
from nomac.settings import AnalogSettings

# The model runs a few times for each tile, so unless `samples` is set it is scored on this many vectors.
_VECTORS, _HIDDEN_VECTORS, _CHIP_VECTORS = 2048, 1024, 512
# On a chip, a gain must be this many standard errors.
_SIGNIFICANCE = 2.0
# A gain of this share of the score is always enough.
_CLEAR_GAIN = 0.01

Scores = list[float]


@dataclass(frozen=True)
class _Pass:
    """One walk through the model."""

    groups: dict[str, list[list[Tile]]]  # of each layer, the tiles that are tightened together
    least_gain: float = 0.0  # as a share of the score


def judge_for_greedy(job: Job, settings: AnalogSettings, bench: Bench | None) -> Judge:
    if settings.samples:
        return Judge(job, job.batches, settings.metric)
    vectors = _HIDDEN_VECTORS if reads_hidden(job, settings.metric) else _VECTORS
    return Judge(job, spread(regroup(job.batches, 512), _CHIP_VECTORS if bench else vectors), settings.metric)


def greedy(job: Job, judge: Judge, settings: AnalogSettings, rule: str | None, bench: Bench | None) -> list[float]:
    """Search every tile's range. Returns the score at the start and after each layer of each pass.

    With a `rule`, each layer's ranges start anew from what the finished layers before it now give it.
    """
    layers = converted_layers(job.model)
    single = {name: [[tile] for tile in layer.tiles] for name, layer in layers.items()}
    with searching(layers.values(), settings.seed), judge.reading(job.model):
        if bench or not judge.reads_hidden:
            return _walk(job, judge, settings, _Pass(single), rule, bench)
        # A classifier's few rows leave the score open to chance gains, which no later step could undo. So the large
        # gains are taken first, all over the model, and single tiles are judged when it is much less noisy.
        rows = {name: _sharing_inputs(layer.tiles) for name, layer in layers.items()}
        coarse = _walk(job, judge, settings, _Pass(rows, _fair_share(rows)), rule, None)
        fine = _walk(job, judge, settings, _Pass(single, _fair_share(single)), None, None)
        return coarse + fine[1:]


def _sharing_inputs(tiles: list[Tile]) -> list[list[Tile]]:
    rows = defaultdict(list)
    for tile in tiles:
        rows[tile.group, tile.row].append(tile)
    return list(rows.values())


def _fair_share(groups: dict[str, list[list[Tile]]]) -> float:
    """A step must gain as much of the score as an average group accounts for."""
    return min(_CLEAR_GAIN, 1 / sum(map(len, groups.values())))


def _walk(
    job: Job, judge: Judge, settings: AnalogSettings, plan: _Pass, rule: str | None, bench: Bench | None
) -> list[float]:
    layers = converted_layers(job.model)
    # The replay's trial runs need repeatable noise, so they come before the chip takes over.
    replay = Replay(job.model, judge.batches, job.layers, lambda batch: set_noise(layers.values(), batch), job.ranks)

    def measure() -> Scores:
        return [judge(replay.finish()) for _ in range(bench.repeats if bench else 1)]

    def is_finished(layer: AnalogLayer, tiles: list[Tile]) -> bool:
        return bench is not None and all(bench.restore(layer, tile) for tile in tiles)

    history: list[float] = []
    scores: Scores = []
    order = (layers[name] for stage in replay for names in stage for name in names)
    with bench.running(layers.values(), job.record.notes) if bench else nullcontext():
        for layer in track(order, "Searching ranges", len(layers)):
            groups = [tiles for tiles in plan.groups[layer.name] if not is_finished(layer, tiles)]
            if not groups:
                continue
            if bench or not scores:
                scores = measure()
            history = history or [statistics.fmean(scores)]
            untouched = groups == plan.groups[layer.name]
            if rule and untouched and _resample(replay, RangeRule(layer, rule, settings, job.ranks)):
                scores = measure()
            for tiles in groups:
                scores = _tighten(layer, tiles, scores, measure, settings, plan.least_gain)
                if bench:
                    (tile,) = tiles
                    bench.finish(layer, tile)
            history.append(statistics.fmean(scores))
    return history


def _tighten(
    layer: AnalogLayer,
    tiles: list[Tile],
    scores: Scores,
    measure: Callable[[], Scores],
    settings: AnalogSettings,
    least_gain: float,
) -> Scores:
    places = ([tile.row for tile in tiles], [tile.column for tile in tiles])
    alphas = layer.input_range[places].double()
    try:
        for _ in range(settings.max_steps):
            layer.input_range[places] = (alphas * settings.step).float()
            if not _better(tighter := measure(), scores, least_gain):
                break
            alphas, scores = alphas * settings.step, tighter
    finally:
        layer.input_range[places] = alphas.float()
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


def _better(new: Scores, old: Scores, least_gain: float) -> bool:
    gain = statistics.fmean(old) - statistics.fmean(new)
    if not math.isfinite(gain):
        return gain > 0
    if len(new) == 1:
        return gain > least_gain * abs(old[0])
    return gain > _SIGNIFICANCE * math.sqrt((statistics.variance(new) + statistics.variance(old)) / len(new))
