"""Each finished block's layers on disk, so that they leave memory, and an interrupted job resumes."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from nomac.data.batches import Batch
from nomac.errors import NomacError
from nomac.files import new_file
from nomac.model.identity import SourceFiles, tensor_digest
from nomac.model.matrix import MatrixLayer
from nomac.model.portraits import Painter
from nomac.model.pretrained import is_pretrained
from nomac.record import Origin
from nomac.runtime import mapped
from nomac.runtime.ranks import Ranks

_JOURNALS: WeakKeyDictionary[nn.Module, Journal] = WeakKeyDictionary()


@dataclass(frozen=True)
class Journal:
    """Files are named by the job's `fingerprint`, so no other job's are ever read or replaced."""

    folder: Path | None  # None keeps nothing
    fingerprint: str
    ranks: Ranks
    figures: dict[str, dict[str, Any]]  # the record's, by layer, which are kept with the layers
    source: SourceFiles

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
                self.source.check()
                if self.ranks.leads_machine:
                    self._write(file, layers)
                self.ranks.any(False)
            else:
                self._verify(file)
            return self._read(file, empty)
        except SafetensorError as error:
            raise NomacError(f"{file} is damaged. Delete it, and that block is converted again.") from error

    def close(self, model: nn.Module) -> None:
        """At the end of the job that made `model`. With a work folder, it still reads from the source's files."""
        self.source.check()
        if self.folder is not None:
            _JOURNALS[model] = self

    def discard(self) -> None:
        """Delete this job's blocks, with any that a kill left half written, and no other job's."""
        if self.folder is None:
            return
        for file in self.folder.glob(f"{self.fingerprint}-*"):
            file.unlink(missing_ok=True)
        for scratch in self.folder.glob(f".{self.fingerprint}-*"):
            shutil.rmtree(scratch, ignore_errors=True)

    def _write(self, file: Path, layers: Mapping[str, MatrixLayer]) -> None:
        tensors = {
            f"{name}/{key}": tensor.clone(memory_format=torch.contiguous_format)
            for name, layer in layers.items()
            for key, tensor in layer.state_dict().items()
            if key not in layer.BORROWED
        }
        layouts = {name: layer.layout() for name, layer in layers.items()}
        figures = {name: own for name, own in self.figures.items() if name in layers}
        about = {"layouts": json.dumps(layouts), "figures": json.dumps(figures)}
        with new_file(file) as draft:
            save_file(tensors, draft, about | {"digest": _block_digest(tensors, about)})

    def _verify(self, file: Path) -> None:
        with safe_open(file, "pt") as saved:
            about, names = saved.metadata() or {}, saved.keys()
            if about.get("digest") != _block_digest({name: saved.get_tensor(name) for name in names}, about):
                raise SafetensorError("The digest does not match.")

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


def journal_of(model: nn.Module) -> Journal | None:
    """The journal that a converted model came through, if it was made in this process with a work folder."""
    return _JOURNALS.get(model)


def fingerprint(model: nn.Module, origin: Origin, batches: Iterable[Batch], options: object, ranks: Ranks) -> str:
    """A name for all that decides a job's result. `origin` stands for the model's state dict."""
    painter, saved = Painter(model, tensor_digest), model.state_dict().keys()
    classes = [(name, type(module).__qualname__) for name, module in model.named_modules()]
    unsaved = [buffer for name, buffer in model.named_buffers() if name not in saved]
    inputs = [(batch.args, batch.kwargs) for batch in batches]
    config = painter.portrait(model.config) if is_pretrained(model) else None
    shared = _digest([version("nomac"), options, origin, classes, config, painter.portrait([unsaved, inputs])])
    if len(ranks.concat(torch.tensor([list(shared)])).unique(dim=0)) > 1:
        raise NomacError("The ranks were given different models, data or options. Give each rank all of the data.")

    # A model may hold its rank or its device, so the first rank's attributes and hooks stand for all.
    libraries = (torch.__version__, version("transformers"))
    whole = _digest([shared, libraries, [painter.module(module) for module in model.modules()]])
    return bytes(ranks.concat(torch.tensor([list(whole)]))[0].tolist()).hex()[:16]


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _block_digest(tensors: Mapping[str, Tensor], about: Mapping[str, str]) -> str:
    contents = [(name, tensor_digest(tensors[name])) for name in sorted(tensors)]
    return _digest([about.get("layouts"), about.get("figures"), contents]).hex()
