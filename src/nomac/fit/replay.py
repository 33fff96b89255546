"""Running a model one block at a time, with no knowledge of its architecture.

Stage k is what the model does after block k - 1 and up to the end of block k; the last stage is what follows the
last block. To reach a stage the model is called as usual, while each finished block returns its remembered output
at once. So masks, position tables and skip connections arrive by the model's own code.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nomac.data.batches import Batch
from nomac.model.blocks import find_blocks, standing_in
from nomac.model.matrix import geometry_of
from nomac.model.pretrained import is_causal
from nomac.numerics.attention import RoughAttention
from nomac.runtime.ranks import ALONE, Ranks
from nomac.runtime.trees import output_tensors


class _StageOver(BaseException):
    """Unwinds the model's forward. It is no Exception, which the model might catch."""


class _Input:
    """A layer's input at the moment of a call. The same tensor is another input once it is changed in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor  # While it lives, no other has its id.
        self.identity = (id(tensor), tensor._version, tensor.abs().nansum().item())  # `.data` has no version.


class Replay:
    """A model and its batches, paused before a stage.

    `stages[k]` lists stage k's layers in the order of their calls. Layers that read the same tensor, as
    q, k and v do, are listed together. `prepare` is told each batch's index before the batch runs. Of the
    batches, only this rank's share is run. `rough` allows `RoughAttention`.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: list[Batch],
        layers: list[str],
        prepare: Callable[[int], None] = lambda index: None,
        ranks: Ranks = ALONE,
        rough: bool = False,
    ) -> None:
        self.model, self.prepare, self._rough = model, prepare, False
        example = batches[0].brief(is_causal(model))
        self._blocks = list(find_blocks(model))
        has_blocks = bool(self._blocks)
        self._start([example])
        calls, expected = self._trace(layers)
        counts = Counter(name for name, tensor in calls if tensor is None)
        self._blocks = [name for name, count in counts.items() if count == 1]

        # Most models need only the latest output of each list of blocks. Some need all, and some blocks have
        # effects that remembering their outputs would lose. One trial run tells which.
        for self._forget in (True, False):
            if self._reproduces(example, expected):
                break
        else:
            self._blocks = []
        self.stages = self._plan(calls, layers)
        self.runs_whole = has_blocks and not self._blocks  # though it has blocks
        self._start(batches, ranks)
        self._rough = rough

    def __iter__(self) -> Iterator[list[list[str]]]:
        """Each stage that has layers. Stages that the caller passes over are run when a later one needs them."""
        for index, stage in enumerate(self.stages):
            if stage:
                self._wanted = index
                yield stage

    def __len__(self) -> int:
        return sum(map(bool, self.stages))

    def catch_up(self) -> None:
        """Run the stages that were passed over."""
        while self._position < self._wanted:
            self._advance()

    def rehearse(self) -> None:
        """Run this stage on every batch, for the hooks that watch it."""
        self.catch_up()
        for index in self._outputs:
            self._run(index, whole=False)

    def advance(self) -> None:
        """Run this stage on every batch, and move to the next."""
        self.catch_up()
        self._advance()

    def finish(self) -> Iterator[Any]:
        """The model's output for each batch, computed from this stage on."""
        self.catch_up()
        return (self._run(index, whole=True) for index in self._outputs)

    def _advance(self) -> None:
        for index, outputs in self._outputs.items():
            result = self._run(index, whole=False)
            if isinstance(result, _StageOver):
                block = self._blocks[self._position]
                parent = block.rpartition(".")[0]
                latest = next((name for name in reversed(outputs) if name.rpartition(".")[0] == parent), None)
                if self._forget and latest is not None:
                    outputs[latest] = tree_map_only(Tensor, _forgotten, outputs[latest])
                outputs[block] = result.args[0]
        self._position += 1

    def _start(self, batches: list[Batch], ranks: Ranks = ALONE) -> None:
        self.batches, self.batch, self._position, self._wanted = batches, batches[0], 0, 0
        self._outputs: dict[int, dict[str, Any]] = {index: {} for index in ranks.share(len(batches))}

    @torch.no_grad()
    def _run(self, index: int, whole: bool) -> Any:
        def stop(block: nn.Module, args: tuple, output: Any) -> None:
            raise _StageOver(output)

        self.batch = self.batches[index]
        self.prepare(index)
        with ExitStack() as undo:
            for name, output in self._outputs[index].items():
                undo.enter_context(standing_in(self.model.get_submodule(name), partial(_remembered, output)))
            if self._rough:
                undo.enter_context(RoughAttention())
            if not whole and self._position < len(self._blocks):
                block = self.model.get_submodule(self._blocks[self._position])
                # It comes before the user's hooks, which will run again on the remembered output.
                undo.enter_context(block.register_forward_hook(stop, prepend=True))
            try:
                return self.batch.run(self.model)
            except _StageOver as over:
                return over.with_traceback(None)

    def _trace(self, layers: list[str]) -> tuple[list[tuple[str, _Input | None]], Any]:
        """In order, each layer's call with its input and each block's end; then the model's output."""
        calls: list[tuple[str, _Input | None]] = []
        with ExitStack() as hooks:
            for name in layers:
                hooks.enter_context(watch(self.model, name, lambda x, name=name: calls.append((name, _Input(x)))))
            for name in self._blocks:
                block = self.model.get_submodule(name)
                hooks.enter_context(block.register_forward_hook(lambda *_, n=name: calls.append((n, None))))
            return calls, self._run(0, whole=True)

    def _reproduces(self, example: Batch, expected: Any) -> bool:
        self._start([example])
        with suppress(Exception):
            for _ in self._blocks:
                self.advance()
            pairs = zip(output_tensors(self._run(0, whole=True)), output_tensors(expected), strict=True)
            return all(torch.allclose(found, wanted, rtol=1e-4, atol=1e-6, equal_nan=True) for found, wanted in pairs)
        return False

    def _plan(self, calls: list[tuple[str, _Input | None]], layers: list[str]) -> list[list[list[str]]]:
        stage, reads = 0, defaultdict(list)
        for name, tensor in calls:
            if tensor is not None:
                reads[name].append((stage, tensor.identity))
            elif name in self._blocks:
                stage += 1
        if any(read[0][0] != read[-1][0] for read in reads.values()):
            self._blocks = []  # A layer that serves two stages must see the inputs of both.
            return self._plan(calls, layers)

        sharing = defaultdict(list)
        for name, read in reads.items():
            shape = geometry_of(self.model.get_submodule(name))
            sharing[tuple(read), shape.width, shape.groups, shape.window].append(name)
        stages: list[list[list[str]]] = [[] for _ in range(len(self._blocks) + 1)]
        for names in sharing.values():
            stages[reads[names[0]][0][0]].append(names)
        for name in layers:
            if name not in reads:  # Other batches may reach it, as with an expert.
                inside = (k for k, block in enumerate(self._blocks) if f"{name}.".startswith(f"{block}."))
                stages[next(inside, -1)].append([name])
        return stages


def watch(model: nn.Module, name: str, observe: Callable[..., None]) -> AbstractContextManager:
    """Within this context, `observe` is shown the input of each call of a layer.

    This is no hook, as a parent that calls the layer's `forward` would pass a hook by.
    """
    layer = model.get_submodule(name)
    forward = layer.forward

    def watched(*args: Any, **kwargs: Any) -> Any:
        observe(*args, *kwargs.values())
        return forward(*args, **kwargs)

    return standing_in(layer, watched)


def _forgotten(tensor: Tensor) -> Tensor:
    """Takes no memory, and spoils whatever is computed from it."""
    return tensor.new_full((), torch.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _remembered(output: Any, *args: Any, **kwargs: Any) -> Any:
    # A copy, as the model may go on to change it in place.
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if any(tensor.stride()) else tensor, output)
