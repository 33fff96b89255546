"""What a converted model stores."""

from collections import Counter
from collections.abc import Iterable

from nomac.model.matrix import LAYOUT_BYTES, weight_count
from nomac.shift.layer import ShiftLayer


def stored_bytes(layers: Iterable[ShiftLayer]) -> Counter[str]:
    """Every byte of the layers' tensors, by its use. A tensor that layers share counts once."""
    counts: Counter[str] = Counter()
    seen = set()
    for layer in layers:
        sections = layer.format.sections(layer.preconditioner.width)
        counts.update(
            {use: size * len(layer.packed) for use, size in zip(("codes", "signs", "strides"), sections, strict=True)}
        )
        counts["layout"] += LAYOUT_BYTES
        for name, tensor in layer.named_buffers():
            if name != "packed" and tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                counts["preconditioner" if "." in name else "bias" if name == "bias" else "scales"] += tensor.nbytes
    return counts


def bits_per_weight(layers: Iterable[ShiftLayer]) -> float:
    layers = list(layers)
    return 8 * stored_bytes(layers).total() / weight_count(layers)
