"""Backward passes in which memory follows one block, and not the model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nomac.network.batches import Batch
from nomac.network.blocks import find_blocks, standing_in
from nomac.network.matrix import converted_layers, weight_count
from nomac.network.paging import Pager

# Recomputing costs a second forward pass. Up to this many weights, a batch's activations are too small to matter.
_RECOMPUTE_FROM = 2**28

# Given a layer's name, input and output: a tensor to keep, and what to call with that and the output's gradient.
Watcher = Callable[[str, Tensor, Tensor], tuple[Tensor, Callable[[Tensor, Tensor], None]]]


@contextmanager
def recomputing(model: nn.Module, pager: Pager) -> Iterator[None]:
    """A large model's blocks keep only their inputs for the backward pass, and then run again with the same noise."""

    @contextmanager
    def again(draws: dict[Any, int]) -> Iterator[None]:
        later = {layer: layer.draw for layer in draws}
        try:
            for layer, draw in draws.items():
                layer.draw = draw
            with pager:
                yield
        finally:
            for layer, draw in later.items():
                layer.draw = draw

    def run(forward: Callable, layers: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        contexts = (nullcontext(), again({layer: layer.draw for layer in layers}))
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint(partial(forward, **kwargs), *args, context_fn=lambda: contexts, **options)

    size = weight_count(converted_layers(model).values()) + sum(p.numel() for p in model.parameters())
    with ExitStack() as undo:
        for block in map(model.get_submodule, find_blocks(model) if size >= _RECOMPUTE_FROM else ()):
            undo.enter_context(standing_in(block, partial(run, block.forward, list(converted_layers(block).values()))))
        yield


def backpropagate(
    model: nn.Module, pager: Pager, names: Iterable[str], batch: Batch, loss: Callable[[Any], Tensor], watcher: Watcher
) -> None:
    """Show `watcher` each call of the named layers, and its gradient: zeros, if the loss does not depend on it."""
    anchor, ends = torch.zeros((), requires_grad=True), list[Tensor]()

    def tap(name: str, layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        if not output.numel():
            return output
        kept, use = watcher(name, (*args, *kwargs.values())[0].detach(), output.detach())
        if not torch.is_grad_enabled():
            use(kept, torch.zeros_like(output))
            return output
        output, end = _Tap.apply(output, kept, anchor, use)
        if first_pass:
            ends.append(end)
        return output

    with ExitStack() as hooks, recomputing(model, pager), torch.enable_grad():
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(tap, name), with_kwargs=True))
        first_pass = True
        total = loss(batch.run(model)) + anchor
        first_pass = False
        sum(ends, total).backward()


class _Tap(torch.autograd.Function):
    """Passes a layer's output on. Its second result, a zero to add to the loss, makes sure that backward comes here."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, kept: Tensor, anchor: Tensor, use: Callable) -> tuple[Tensor, Tensor]:
        ctx.use = use
        ctx.save_for_backward(kept)
        return output.clone(), output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        ctx.use(*ctx.saved_tensors, gradient)
        return gradient, None, None, None
