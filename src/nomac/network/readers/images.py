"""Folders of images. The name of each folder directly inside is the label of the images under it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from nomac.errors import NomacError
from nomac.network.batches import Counted
from nomac.network.readers.labels import class_indices, is_classifier
from nomac.network.readers.text import with_spare

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_BATCH = 4


def image_batches(
    folder: Path, model: Any, processor: Any, samples: int | None, labelled: bool, names: Path | None
) -> list[Counted]:
    files = sorted(_image_files(folder))
    if not files:
        raise NomacError(f"{folder} has no images.")
    parts = with_spare(len(files), samples, 4)
    return [_batches(folder, [files[i] for i in part], model, processor, labelled, names) for part in parts]


def _batches(
    folder: Path, files: list[Path], model: Any, processor: Any, labelled: bool, names: Path | None
) -> Counted:
    for file in files:
        open_image(file, decode=False)

    labels = None
    places = [file.relative_to(folder).parts for file in files]
    if labelled and is_classifier(model) and any(len(place) > 1 for place in places):
        if stray := next((place[0] for place in places if len(place) == 1), None):
            raise NomacError(f"{folder / stray} is in no class folder, though other images are.")
        labels = torch.tensor(class_indices([place[0] for place in places], model, names))

    def batch_at(start: int) -> dict[str, Any]:
        images = [open_image(file) for file in files[start : start + _BATCH]]
        batch = {"pixel_values": processor(images, return_tensors="pt")["pixel_values"].to(model.dtype)}
        return batch if labels is None else batch | {"labels": labels[start : start + _BATCH]}

    starts = range(0, len(files), _BATCH)
    return Counted(map(batch_at, starts), len(starts))


def open_image(file: Path, decode: bool = True) -> Image.Image | None:
    """The image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        with Image.open(file) as stored:
            if not decode:
                return None
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):
                image = image.point(lambda level: level / 257)
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise NomacError(f"{file} is not a readable image: {error}") from None


def _image_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, as data sets are often put together from them, and skips what is hidden."""
    for entry in folder.iterdir():
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            if entry.resolve() not in above:
                yield from _image_files(entry, above | {folder.resolve()})
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry
