"""Each finished block's layers on disk, so that they leave memory, and an interrupted job resumes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from nomac.errors import NomacError
from nomac.files import new_file
from nomac.network import mapped
from nomac.network.batches import Batch
from nomac.network.identity import tensor_digest
from nomac.network.matrix import MatrixLayer
from nomac.network.ranks import Ranks
from nomac.record import Origin


@dataclass(frozen=True)
class Journal:
    """Files are named by the job's `fingerprint`, so no other job's are ever read or replaced."""

    folder: Path | None  # None keeps nothing
    fingerprint: str
    ranks: Ranks
    figures: dict[str, dict[str, Any]]  # the record's, by layer, which are kept with the layers

    def layers[Layer: MatrixLayer](
        self, step: str, make: Callable[[], dict[str, Layer]], empty: Callable[[str, dict[str, Any]], Layer]
    ) -> dict[str, Layer]:
        """What `make` gives, or gave in an earlier run. `empty` builds a layer from its name and layout.

        New layers are read back too, so a resumed run goes on from exactly what an unbroken one does.
        """
        if self.folder is None:
            return make()
        file = self.folder / f"{self.fingerprint}-{step}.safetensors"
        try:
            if self.ranks.any(not file.exists()):
                layers = make()
                if self.ranks.leads_machine:
                    self._write(file, layers)
                self.ranks.any(False)
            return self._read(file, empty)
        except SafetensorError as error:
            raise NomacError(f"Cannot use {file}: {error}. Free some space, or delete that file.") from error

    def _write(self, file: Path, layers: Mapping[str, MatrixLayer]) -> None:
        tensors = {
            f"{name}/{key}": tensor.clone(memory_format=torch.contiguous_format)
            for name, layer in layers.items()
            for key, tensor in layer.state_dict().items()
            if key not in layer.BORROWED
        }
        layouts = {name: layer.layout() for name, layer in layers.items()}
        figures = {name: own for name, own in self.figures.items() if name in layers}
        with new_file(file) as draft:
            save_file(tensors, draft, {"layouts": json.dumps(layouts), "figures": json.dumps(figures)})

    def _read[Layer: MatrixLayer](self, file: Path, empty: Callable[[str, dict[str, Any]], Layer]) -> dict[str, Layer]:
        with safe_open(file, "pt") as saved:
            self.figures.update(json.loads(saved.metadata()["figures"]))
            layers = {name: empty(name, layout) for name, layout in json.loads(saved.metadata()["layouts"]).items()}
            for name, layer in layers.items():
                state = {key: saved.get_tensor(f"{name}/{key}") for key in layer.state_dict().keys() - layer.BORROWED}
                mapped.register(state.values())
                # The floats are few, and later steps change them.
                state = {key: t.clone() if t.is_floating_point() else t for key, t in state.items()}
                layer.load_state_dict(state, strict=False, assign=True)
        return layers


def fingerprint(model: nn.Module, origin: Origin, batches: Iterable[Batch], options: object, ranks: Ranks) -> str:
    """A name for all that decides a job's result. `origin` stands for the model's state dict."""
    structure = ([(name, type(module)) for name, module in model.named_modules()], vars(model).get("config"))
    digest = hashlib.sha256(repr((version("nomac"), options, origin, structure)).encode())
    saved = model.state_dict().keys()
    unsaved = [buffer for name, buffer in model.named_buffers() if name not in saved]
    for tensor in chain(unsaved, *(batch.tensors for batch in batches)):
        digest.update(tensor_digest(tensor))
    if len(ranks.concat(torch.tensor([list(digest.digest())])).unique(dim=0)) > 1:
        raise NomacError("The ranks were given different models, data or options. Give each rank all of the data.")
    return digest.hexdigest()[:16]
