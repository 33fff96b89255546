"""Backward passes through models that were written for inference, in which memory follows one block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from nomac.data.batches import Batch
from nomac.model.blocks import find_blocks, standing_in
from nomac.model.matrix import converted_layers, weight_count
from nomac.model.paging import Pager
from nomac.runtime.trees import tensors_in

# Recomputing costs a second forward pass. Up to this many weights, a batch's activations are too small to matter.
_RECOMPUTE_FROM = 2**28

# Given a layer's name, input and output: a tensor to keep, and what to call with that and the output's gradient.
Watcher = Callable[[str, Tensor, Tensor], tuple[Tensor, Callable[[Tensor, Tensor], None]]]


@dataclass(frozen=True)
class Trial:
    output: Any
    overwrites: bool  # whether the model changes in place what a backward pass needs, as `h += layer(h)` does


def try_out(model: nn.Module, names: Iterable[str], batch: Batch, error: float = 0.0, gradients: bool = True) -> Trial:
    """Run a model as if a backward pass to the named layers would follow, but keep no activations.

    Each of those layers' outputs is disturbed by a relative `error`, so a float model behaves as if converted.
    """
    generator, anchor = torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)
    needed: list[tuple[Tensor, int]] = []

    def need(tensor: Tensor) -> None:
        if not tensor.is_inference() and tensor.layout == torch.strided:
            # This has no memory, but goes on counting the tensor's changes.
            witness = tensor.detach()
            witness.data = tensor.new_empty(0)
            needed.append((witness, witness._version))

    def need_inputs(module: nn.Module, args: tuple) -> None:
        for tensor in tensors_in(args):
            need(tensor)

    def disturb(layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        need_inputs(layer, (args, kwargs))
        if error and output.numel():
            signs = torch.randn(output.shape[-1], generator=generator).sign().to(output)
            output = output + signs * (error * output.detach().abs().mean())
        return output + anchor

    with ExitStack() as hooks, saved_tensors_hooks(need, _unchanged), torch.set_grad_enabled(gradients):
        for name in names:
            hooks.enter_context(_tapping(model.get_submodule(name), disturb))
        for block in _recomputed_blocks(model):
            hooks.enter_context(block.register_forward_pre_hook(need_inputs))
        output = batch.run(model)
    return Trial(output, any(witness._version != version for witness, version in needed))


def keeping_activations(model: nn.Module, pager: Pager, overwrites: bool) -> AbstractContextManager:
    """The context for a forward pass and its backward pass. `overwrites` is from a `Trial` of the model."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    # A block that ran again would overwrite its activations again, so such a model keeps copies of them all.
    return saved_tensors_hooks(copy, _unchanged) if overwrites else recomputing(model, pager)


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

    with ExitStack() as undo:
        for block in _recomputed_blocks(model):
            undo.enter_context(standing_in(block, partial(run, block.forward, list(converted_layers(block).values()))))
        yield


def backpropagate(
    model: nn.Module,
    pager: Pager,
    names: Iterable[str],
    batch: Batch,
    loss: Callable[[Any], Tensor] | None,
    watcher: Watcher,
    overwrites: bool = False,
) -> None:
    """Show `watcher` each call of the named layers, and its gradient: zeros, if no `loss` depends on it."""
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

    with ExitStack() as hooks, keeping_activations(model, pager, overwrites), torch.set_grad_enabled(loss is not None):
        for name in names:
            hooks.enter_context(_tapping(model.get_submodule(name), partial(tap, name)))
        first_pass = True
        output = batch.run(model)
        first_pass = False
        if loss is not None:
            total = loss(output) + anchor
            del output  # A language model's logits are large.
            sum(ends, total).backward()


def _tapping(layer: nn.Module, hook: Callable) -> RemovableHandle:
    """The hook comes before the layer's own, so that it sees the very input and output of the matrix product."""
    return layer.register_forward_hook(hook, with_kwargs=True, prepend=True)


def _recomputed_blocks(model: nn.Module) -> list[nn.Module]:
    size = weight_count(converted_layers(model).values()) + sum(p.numel() for p in model.parameters())
    return [model.get_submodule(name) for name in find_blocks(model)] if size >= _RECOMPUTE_FROM else []


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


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
