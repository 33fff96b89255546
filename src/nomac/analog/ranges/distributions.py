"""Stand-in inputs, drawn from whichever of a few distributions fits the real ones best."""

import numpy as np
import torch
from torch import Tensor

CANDIDATES = ("norm", "laplace", "logistic", "t", "expon", "uniform")
_FITTED_VALUES = 4096


def draw_fitted(sample: Tensor, tokens: int, seed: int) -> tuple[Tensor, str]:
    """[groups, tokens, width] like `sample`, and the name that SciPy gives the chosen distribution.

    Each channel keeps its own mean and spread. The shape is fitted to all channels together, by maximum
    likelihood, and the candidate with the best Akaike criterion wins.
    """
    from scipy import stats

    spread, mean = torch.std_mean(sample, 1, keepdim=True, correction=0)
    values = ((sample - mean) / spread)[(spread > 0).expand_as(sample)].double().numpy()
    if not len(values):
        return mean.expand(-1, tokens, -1).contiguous(), "constant"
    generator = np.random.default_rng(seed)
    values = generator.choice(values, min(len(values), _FITTED_VALUES), replace=False)
    fits = {name: getattr(stats, name)(*getattr(stats, name).fit(values)) for name in CANDIDATES}
    best = max(fits, key=lambda name: fits[name].logpdf(values).sum() - len(fits[name].args))
    draws = torch.from_numpy(fits[best].rvs((len(sample), tokens, sample.shape[2]), generator)).float()
    # A tail heavy enough to fit the bulk can reach far past anything that the layer was seen to get.
    return mean + spread * draws.clamp(-(limit := len(values) ** 0.5), limit), best
