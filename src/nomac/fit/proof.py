"""Proof, before the long work, that a model still computes the same with converted layers in it.

Each layer to convert is replaced by an exact stand-in, which has a converted layer's interface and the float
weight. The first batch, and one decoding step of a model that generates, must then give the original's output.

A layer is replaced whole where it can be. If the model reaches into it, the layer stays, and only its weight is
replaced, by a `MatrixStack`. So is a bare parameter that is only multiplied by. What works neither way stays in float.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nomac.data.batches import Batch
from nomac.errors import NomacError, first_line
from nomac.model import surgery
from nomac.model.copying import CopyOnWrite, borrowing_copy, computes_weight, fix_weight
from nomac.model.matrix import MatrixLayer, is_transposed
from nomac.model.paging import Pager
from nomac.model.pretrained import generates
from nomac.model.stacks import Projection, split_of, stack_in
from nomac.model.views import WeightView
from nomac.record import Convolution, Split
from nomac.runtime.trees import output_tensors

_COMPARED = 2**20  # values of each output
_MOST_TRIED_ALONE = 64  # layers that share a role

NOT_A_PRODUCT = "the model computes with its weight in other ways than a matrix product, instead of calling it"
NOT_USED = "it is no plain layer, and the first batch does not multiply by its weight"


@dataclass
class Plan:
    """What the proof allows."""

    layers: list[str]  # to replace whole
    splits: dict[str, Split] = field(default_factory=dict)  # parameters to replace by stacks of layers
    refused: dict[str, str] = field(default_factory=dict)  # parameters that stay in float, and why
    attributes: dict[str, Any] = field(default_factory=dict)  # These two are as in the `Record`.
    set_by_running: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Prover:
    """Runs the float model once, and then compares copies of it with that run.

    `model` is what to convert. It differs from the given one only if that rewrites its weights on its first call.
    """

    def __init__(self, model: nn.Module, batch: Batch, device: torch.device) -> None:
        self.model = model
        self._batch, self._device = batch, device
        self._decodes = generates(model)
        first = self._float_copy()
        try:
            self._wanted, wrote = self._run(first)
        except NomacError:
            raise
        except Exception as error:
            raise NomacError(f"The model fails on the first batch of the data: {first_line(error)}") from error
        self._changed, self._wrote = _changed_attributes(model, first), wrote
        if wrote:
            # RWKV rescales its weights once, and notes that in an attribute. Its model is the one after that.
            self.model = first
            self._wanted, _ = self._run(self._float_copy())

    def prove(self, adapted: nn.Module, layers: list[str], parameters: list[str]) -> Plan:
        """As many of the plain `layers` and of the other `parameters` of the `adapted` model as can be converted."""
        whole = list(layers)
        uses: dict[str, _Uses] = defaultdict(_Uses)
        while True:
            # A layer that cannot be replaced whole may still have its weight replaced.
            opened = [f"{name}.weight".lstrip(".") for name in layers if name not in whole]
            candidates = [name for name in parameters + opened if _can_stack(adapted, name)]
            traced = [name for name in candidates if not uses[name].read]
            fault, reached_into = self._trace(whole, traced, uses)
            if reached_into:
                whole = [name for name in whole if name not in reached_into]
            elif not fault:
                break
            elif any(uses[name].read for name in traced):
                continue  # Perhaps one was written to, which tracing does not pass on.
            elif unadapted := self._fault([], {}):
                return self._unprovable(layers, parameters, unadapted)
            elif (passing := _largest_passing(whole, lambda names: not self._fault(names, {}))) != whole:
                whole = passing
            else:
                break

        plan = Plan(whole, attributes=self._changed if self._wrote else {}, set_by_running=list(self._changed))
        for name in parameters + opened:
            if name in candidates and (split := uses[name].split(adapted.get_parameter(name))):
                plan.splits[name] = split
            else:
                plan.refused[name] = NOT_A_PRODUCT if uses[name].any or name not in candidates else NOT_USED
        if plan.splits and (fault := self._fault(whole, plan.splits)):
            splits = plan.splits
            kept = _largest_passing(splits, lambda names: not self._fault(whole, {n: splits[n] for n in names}))
            plan.splits = {name: splits[name] for name in kept}
            plan.refused |= dict.fromkeys(splits.keys() - kept, f"with a converted layer in its place, {fault}")
        return plan

    def _float_copy(self) -> nn.Module:
        return surgery.with_eager_experts(borrowing_copy(self.model))

    def _unprovable(self, layers: list[str], parameters: list[str], fault: str) -> Plan:
        """Even with no stand-in, the working copy differs from the float model."""
        again, _ = self._run(self._float_copy())
        if not _difference(again, self._wanted):
            raise NomacError(f"The model cannot be converted: with its attention and experts as layers, {fault}.")
        note = "The model is random even in eval mode, so the conversion could not be checked against it."
        return Plan(layers, refused=dict.fromkeys(parameters, "it is no plain layer"), notes=[note])

    def _trace(self, layers: list[str], parameters: list[str], uses: dict[str, _Uses]) -> tuple[str | None, set[str]]:
        """A trial that adds to `uses` what is done with each parameter. Also names the layers that are reached into."""
        inside: dict[str, _Uses] = defaultdict(_Uses)

        def prepare(model: nn.Module) -> nn.Module:
            for name in parameters:
                module, key = surgery.holder_of(model, name)
                module._parameters[key] = _Tracer.view(module._parameters[key], uses[name], self._device)
            swaps: dict[nn.Module, nn.Module] = {}
            for name in layers:
                source = model.get_submodule(name)
                swaps[source] = _Exact(source, inside[name], self._device)
            return surgery.replace(model, swaps)

        fault = self._trial(surgery.working_copy(self.model), prepare)
        return fault, {name for name, use in inside.items() if use.any}

    def _fault(self, layers: Iterable[str], splits: dict[str, Split]) -> str | None:
        """A trial of the model as it will be."""
        model = surgery.working_copy(self.model)
        sources = [model.get_submodule(name) for name in layers]
        for name, split in splits.items():
            stack_in(*surgery.holder_of(model, name), split)
            sources += model.get_submodule(name).children()
        return self._trial(model, lambda model: surgery.replace(model, {each: _Exact(each) for each in sources}))

    def _trial(self, model: nn.Module, prepare: Callable[[nn.Module], nn.Module]) -> str | None:
        """What goes wrong with the prepared model, if anything."""
        try:
            found, _ = self._run(model, prepare)
        except Exception as error:
            return f"the model fails: {first_line(error)}"
        return _difference(found, self._wanted)

    def _run(
        self, model: nn.Module, prepare: Callable[[nn.Module], nn.Module] | None = None
    ) -> tuple[list[Tensor], bool]:
        """A sample of each output, and whether the model wrote to its weights. What is random is the same each time."""
        pager = Pager(self._device).adopt(model)
        guard = CopyOnWrite(model, pager)
        if prepare:
            model = prepare(model)
        with closing(pager), torch.no_grad(), torch.random.fork_rng(devices=[]), guard:
            torch.default_generator.manual_seed(0)
            outputs = _sampled(replace(self._batch, pager=pager).run(model))
            try:
                if self._decodes:
                    outputs += _sampled(self._decode(model, pager))
            except Exception:
                if prepare:
                    raise
                self._decodes = False  # The float model itself cannot generate from this batch.
        return outputs, guard.wrote

    def _decode(self, model: Any, pager: Pager) -> Any:
        """The logits of a prompt, and of one step that uses the cache."""

        def choose(tokens: Tensor, scores: Tensor) -> Tensor:
            # Always the same token, as rounding could change which is likeliest.
            return torch.zeros_like(scores).index_fill_(1, tokens.new_tensor([scores.shape[1] // 2]), 1)

        prompt = self._batch.brief(causal=not model.config.is_encoder_decoder)
        inputs = {
            key: value
            for key, value in prompt.kwargs.items()
            if key not in ("labels", "use_cache") and not key.startswith("decoder_")
        }
        options: dict[str, Any] = {"max_new_tokens": 2, "do_sample": False, "num_beams": 1, "disable_compile": True}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        output = Batch(kwargs=inputs | options | {"logits_processor": [choose]}, pager=pager).run(model.generate)
        return getattr(output, "logits", None) or output


@dataclass
class _Uses:
    """What a model did with one parameter."""

    splits: set[Split | None] = field(default_factory=set)  # for each product, the cut that it needs
    read: bool = False

    @property
    def any(self) -> bool:
        return self.read or bool(self.splits)

    def split(self, parameter: Tensor) -> Split | None:
        """The one cut that serves every use."""
        split = next(iter(self.splits)) if len(self.splits) == 1 and not self.read else None
        return split if split and parameter.numel() % torch.Size(split.shape).numel() == 0 else None


@dataclass
class _Tracer:
    """The owner of a `WeightView` that still has its numbers, and notes each use."""

    tensor: Tensor
    uses: _Uses

    @classmethod
    def view(cls, tensor: Tensor, uses: _Uses, device: torch.device) -> WeightView:
        return WeightView.whole(cls(tensor, uses), tensor.shape, tensor.dtype, device)

    def multiply(self, layout: Tensor, x: Tensor) -> Tensor:
        self.uses.splits.add(split_of(layout))
        return F.linear(x, self._part(layout).to(x))

    def convolve(self, layout: Tensor, x: Tensor, convolution: Convolution) -> Tensor:
        self.uses.splits.add(split_of(layout, convolution))
        function: Any = (F.conv1d, F.conv2d, F.conv3d)[layout.ndim - 3]
        padding = "same" if convolution.same else 0
        weight = self._part(layout).to(x)
        return function(x, weight, None, convolution.stride, padding, convolution.dilation, convolution.groups)

    def read(self, layout: Tensor) -> Tensor:
        self.uses.read = True
        return self._part(layout)

    def _part(self, layout: Tensor) -> Tensor:
        whole = self.tensor.contiguous()
        return whole.as_strided(layout.shape, layout.stride(), whole.storage_offset() + layout.storage_offset())


class _Exact(MatrixLayer):
    """A converted layer's stand-in. With `uses`, it notes each use of its own or its source's tensors."""

    def __init__(self, source: Any, uses: _Uses | None = None, device: torch.device | None = None) -> None:
        if computes_weight(source):
            fix_weight(source)
        super().__init__(source)
        self._float = (source.weight, source.bias)  # A tuple keeps them out of the parameters, as they will be.
        self._transposed = is_transposed(source)
        self.bias = None if source.bias is None else source.bias.detach()
        if uses is not None and device is not None:
            self.weight = _Tracer.view(source.weight, uses, device)
            if source.bias is not None:
                self.bias = _Tracer.view(source.bias, uses, device)
            source._parameters["weight"] = self.weight  # A list or a closure may still hold the source, and call it.

    def compute(self, input: Tensor) -> Tensor:
        if self.geometry.window:
            return super().compute(input)
        weight, bias = (None if tensor is None else tensor.to(input) for tensor in self._float)
        assert weight is not None
        return F.linear(input, weight.T if self._transposed else weight, bias)

    def multiply(self, vectors: Tensor) -> Tensor:
        weight, bias = self._float
        matrices = weight.to(vectors).reshape(self.geometry.groups, -1, self.geometry.width)
        product = (vectors @ matrices.mT).transpose(0, 1).flatten(1)
        return product.contiguous() if bias is None else (product + bias).contiguous()


def _can_stack(model: nn.Module, parameter: str) -> bool:
    module, key = surgery.holder_of(model, parameter)
    return key in module._parameters and not isinstance(module, Projection)


def _largest_passing(names: Iterable[str], passes: Callable[[list[str]], bool]) -> list[str]:
    """Those of the names that pass together. Layers that play the same role in each block are tried at once."""
    names, roles = list(names), defaultdict(list)
    for name in names:
        roles[re.sub(r"\d+", "", name)].append(name)
    kept: list[str] = []
    for role in roles.values():
        if passes(kept + role):
            kept += role
        elif 1 < len(role) <= _MOST_TRIED_ALONE:
            for name in role:
                if passes([*kept, name]):
                    kept.append(name)
    return [name for name in names if name in kept]


def _sampled(output: Any) -> list[Tensor]:
    """Each tensor of an output, thinned out if it is large."""
    samples = []
    for tensor in output_tensors(output):
        if tensor.numel() > _COMPARED:
            tensor = tensor.flatten()[:: tensor.numel() // _COMPARED * 2 + 1]
        samples.append(tensor.to("cpu", copy=True))
    return samples


def _difference(found: list[Tensor], wanted: list[Tensor]) -> str | None:
    """How two outputs differ by more than rounding, if they do."""
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in wanted]:
        return "the model's output has another shape or type"
    # Integers, such as top classes, can flip with the last bit of a sum. They count only where there is nothing else.
    pairs = list(zip(found, wanted, strict=True))
    for own, exact in [pair for pair in pairs if pair[1].is_floating_point()] or pairs:
        rounding = torch.finfo(exact.dtype).eps if exact.is_floating_point() else 0
        finite = exact.isfinite() & (exact.abs() < 1e30)
        own, exact = own[finite].double(), exact[finite].double()
        if not (own - exact).norm() <= max(1e-3, 8 * rounding) * exact.norm():
            return "the model's output changes"
    return None


def _changed_attributes(before: nn.Module, after: nn.Module) -> dict[str, Any]:
    """The numbers and flags that running the model has set."""
    changed, modules = {}, dict(before.named_modules())
    for name, module in after.named_modules():
        for key, value in vars(module).items():
            old = getattr(modules.get(name), key, None) if isinstance(value, int | float) else None
            if key != "training" and isinstance(old, int | float) and old != value:
                changed[f"{name}.{key}".lstrip(".")] = value
    return changed
