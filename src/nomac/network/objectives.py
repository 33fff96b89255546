"""What a search or a fit lowers."""

from collections.abc import Callable
from typing import Any

from nomac.network.batches import Batch
from nomac.network.metrics import has_logits, hits, kl, l2, negative_snr, surprises

# Takes the converted model's output, the float model's and the batch. Lower is better.
Metric = Callable[[Any, Any, Batch], Any]


METRICS: dict[str, Metric] = {
    "kl": kl,
    "l2": l2,
    "snr": negative_snr,
    "accuracy": lambda output, _, batch: 1 - hits(output, batch).float().mean(),
    "perplexity": lambda output, _, batch: surprises(output, batch).mean(),
}


def choose_metric(metric: str | Metric | None, reference: Any, batch: Batch) -> Metric:
    """By default KL for a text model's logits, and otherwise l2.

    A few images give KL almost nothing to go on, as it looks mostly at each one's top class. l2 uses every logit.
    """
    default = "kl" if has_logits(reference) and "input_ids" in batch.kwargs else "l2"
    return metric if callable(metric) else METRICS[metric or default]
