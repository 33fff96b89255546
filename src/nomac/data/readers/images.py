"""Folders of images. The name of each folder directly inside is the label of the images under it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from nomac.data.batches import Counted
from nomac.data.readers.folders import class_folder, files_under, media_type
from nomac.data.readers.labels import NO_LABEL, class_indices, is_classifier
from nomac.data.readers.spacing import evenly, others
from nomac.errors import NomacError

_BATCH, _SPARE_IMAGES = 4, 4
# Pillow knows these containers by name only. They seldom hold pictures.
_NOT_IMAGES = ("BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
# These count as images too, so that they are refused and not passed over.
_OTHER_SUFFIXES = (
    ".heic",
    ".heif",
    ".jxl",
    ".eps",
    ".exr",
    ".hdr",
    ".dcm",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".raf",
)


def image_batches(
    folder: Path, model: Any, processor: Any, samples: int | None, calibrating: bool, labelled: bool, names: Path | None
) -> tuple[Counted, Counted]:
    """Evenly spaced images, and spare ones when calibrating. They are decoded as they are used."""
    files = list(filter(_is_image, files_under(folder)))
    if not files:
        raise NomacError(f"{folder} has no images.")
    chosen = evenly(len(files), samples)
    spare = others(len(files), chosen, _SPARE_IMAGES if calibrating else 0)
    for index in (*chosen, *spare):
        with _opened(files[index]):
            pass  # A file that is no image is named before the long work.
    labels = _labels(folder, files, model, names) if labelled and is_classifier(model) else None

    def batch_of(indices: list[int]) -> dict[str, Any]:
        images = [open_image(files[index]) for index in indices]
        batch = {"pixel_values": processor(images, return_tensors="pt")["pixel_values"].to(model.dtype)}
        return batch if labels is None else batch | {"labels": labels[indices]}

    def batches(indices: Sequence[int]) -> Counted:
        groups = [list(indices[start : start + _BATCH]) for start in range(0, len(indices), _BATCH)]
        return Counted(map(batch_of, groups), len(groups))

    return batches(chosen), batches(spare)


def _labels(folder: Path, files: list[Path], model: Any, names: Path | None) -> torch.Tensor | None:
    places = [class_folder(folder, file) for file in files]
    if not any(places):
        return None
    if None in places:
        raise NomacError(f"{files[places.index(None)]} is in no class folder, though other images are.")
    classes = class_indices(dict.fromkeys(places), model, names)
    return None if set(classes.values()) == {NO_LABEL} else torch.tensor([classes[place] for place in places])


def _is_image(file: Path) -> bool:
    """By its suffix, or by its first bytes if the suffix says nothing."""
    suffix, kind = file.suffix.lower(), media_type(file)
    if kind == "image" or suffix in _OTHER_SUFFIXES or Image.registered_extensions().get(suffix) in _formats():
        return True
    if kind is not None:
        return False
    try:
        with Image.open(file, formats=("JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP")):
            return True
    except OSError, Image.DecompressionBombError:
        return False


def _formats() -> list[str]:
    """What Pillow decodes itself. It would hand PostScript, which is a program, to Ghostscript."""
    Image.init()
    return [name for name in Image.ID if name not in (*_NOT_IMAGES, "EPS")]


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_formats()) as stored:
            yield stored
    except UnidentifiedImageError:
        raise NomacError(f"{file} is not a readable image. Save it as PNG or JPEG, or remove it.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise NomacError(f"{file} is not a readable image: {error}") from None


def open_image(file: Path) -> Image.Image:
    """The image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(np.asarray(image), stored)
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _eight_bits(levels: np.ndarray, stored: Image.Image) -> Image.Image:
    """A grey image of 16 or 32 bits, which Pillow's own conversion would clip at 255."""
    tags = getattr(stored, "tag_v2", {})
    if stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format == "PPM"):
        black, white = 0.0, 2.0 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1
    else:
        if stored.mode == "I" and stored.format == "TIFF" and tags.get(SAMPLEFORMAT, (1,))[0] == 1:
            levels = levels.view(np.uint32)  # Pillow reads unsigned levels as signed.
        black, white = _scale_of(levels)
    shares = np.nan_to_num((levels.astype(np.float32) - black) / (white - black)).clip(0, 1)
    return Image.fromarray((shares * 255).round().astype(np.uint8))


def _scale_of(levels: np.ndarray) -> tuple[float, float]:
    """Black and white for a type that does not fix them: the first usual scale that fits, or else the levels' range."""
    finite = levels[np.isfinite(levels)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    for white in (1, 255, 65535) if levels.dtype.kind == "f" else (255, 65535):
        # Resampling overshoots a scale by a little.
        if low >= -0.1 * high and high <= 1.1 * white:
            return 0, white
    return low, high
