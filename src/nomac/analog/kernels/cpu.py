"""Tiles on the CPU: oneDNN's products between compiled passes, or one compiled call for a few vectors."""

import torch
from torch import Tensor

from nomac.analog.kernels import Gradients, Work, converters
from nomac.numerics.matmul import ROUGH, product
from nomac.numerics.simd import as_array
from nomac.runtime.threads import parallel

_FEW_TOKENS = 4
_NOTHING = torch.empty(0, 0, dtype=ROUGH)


def multiply(x: Tensor, work: Work, out: Tensor, slopes: Tensor | None = None) -> None:
    """Add the tiles' answers to `x` [groups, tokens, width] to `out` [tokens, outputs].

    `slopes` is [tiles, kinds x tokens, columns], as `converters.read` describes.
    """
    inputs, columns, transfer, outputs = x.numpy(), work.columns.numpy(), work.transfer.numpy(), out.numpy()
    tokens = x.shape[1]
    if tokens <= _FEW_TOKENS and slopes is None and work.weights.dtype == torch.float32:
        with parallel() as parts:
            converters.multiply_few(inputs, work.tiles, work.weights.numpy(), columns, transfer, outputs, parts)
        return
    for index, (tile, weights) in enumerate(zip(work.tiles, work.weights, strict=True)):
        u = weights.new_empty(tokens, weights.shape[1])
        extra = u.new_empty(tokens * (3 if tile["droop"] else bool(tile["read_variance"])), u.shape[1], dtype=ROUGH)
        with parallel():
            converters.drive(inputs, work.tiles, index, as_array(u), as_array(extra))
        # The second-order terms need few digits, so they take the quicker type.
        rough = weights.to(ROUGH) if len(extra) else _NOTHING
        loads = product(extra[: 2 * tokens], rough.abs()) if len(extra) else _NOTHING
        far = product(extra[2 * tokens :], rough) if tile["droop"] else _NOTHING
        products, kept = map(as_array, (product(u, weights), loads, far)), _NOTHING if slopes is None else slopes[index]
        with parallel():
            converters.read(*products, work.tiles, index, columns[index], transfer, outputs, as_array(kept))


def gradients(x: Tensor, work: Work, slopes: Tensor, gradient: Tensor, change: Tensor | None) -> Gradients:
    """From the `slopes` that `multiply` wrote and the gradient of its output. `change` is shaped as the weights."""
    inputs, upstream, columns = x.numpy(), gradient.numpy(), work.columns.numpy()
    x_gradient, totals, dacs, devices = torch.zeros_like(x), [], [], []
    for index, weights in enumerate(work.weights):
        own = torch.empty(x.shape[1], len(weights), dtype=ROUGH)
        arrays = (columns[index], as_array(slopes[index]), as_array(own))
        with parallel():
            totals.append(torch.from_numpy(converters.read_gradient(upstream, work.tiles, index, *arrays).sum(0)))
        back = as_array(product(own, weights.to(ROUGH).T))
        with parallel():
            dacs.append(converters.drive_gradient(inputs, work.tiles, index, back, x_gradient.numpy()).sum())
        if change is not None:
            u = own.new_empty(x.shape[1], weights.shape[1])
            with parallel():
                converters.drive(inputs, work.tiles, index, as_array(u), as_array(_NOTHING))
            devices.append((product(own.T, u.T) * change[index]).sum(1))
    return Gradients(x_gradient, torch.stack(totals), torch.tensor(dacs), torch.stack(devices) if devices else None)
