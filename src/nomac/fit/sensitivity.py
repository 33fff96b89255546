"""How much each layer's error adds to the error of the model's output.

Near the float model, the output's error is about quadratic in a layer's error e: it is (J e)' H (J e), where J is the
Jacobian from the layer to the output and H the Hessian of the measure. Project the output on a random probe whose
covariance is H, and let g be the gradient of that at the layer. Then the mean of (g . e)^2 is that quadratic, and
one backward pass gives g for every layer. The layers' errors are taken to be independent, so their harms add up.
"""

from typing import Any

import torch
from torch import Tensor

from nomac.data.batches import Batch
from nomac.fit.metrics import positions


def probe(output: Any, batch: Batch, generator: torch.Generator, logits: bool) -> Tensor:
    """The output's projection on a random probe, for the KL of `logits` and otherwise for the squared distance."""
    values = positions(output, batch)
    direction = torch.randn(values.shape, generator=generator).to(values.device)
    if logits:
        odds = values.detach().softmax(-1)
        direction *= odds.sqrt()
        direction -= odds * direction.sum(-1, keepdim=True)
    return values.flatten() @ direction.flatten()


def harm(error: Tensor, gradient: Tensor) -> float:
    """From a layer's error and the gradient of a `probe` at its output, both as [vectors, outputs]."""
    return (error.float() * gradient.float()).sum(1).square().sum().item()
