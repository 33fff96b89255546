"""What a converted model remembers of its conversion. It is kept at `model.nomac`, and saved with it."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict

from nomac.errors import NomacError

if TYPE_CHECKING:
    from torch import nn


Precision = Literal["float16", "bfloat16", "float32"]


class Origin(BaseModel):
    """What tells the float model from any other."""

    model_config = ConfigDict(extra="forbid")

    digest: str  # the SHA-256 of its state dict
    dtype: Precision  # the type that most of its float tensors had
    other_dtypes: dict[str, Precision]  # the others, by name


class Convolution(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    same: bool  # whether it pads to keep the size


class Split(BaseModel):
    """How a parameter is cut into equal parts, each of which becomes a layer."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    shape: tuple[int, ...]  # of a layer's weight
    transposed: bool = False  # whether a part is stored as [inputs, outputs]
    convolution: Convolution | None = None


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: Literal["shift", "analog"]
    source: str | None  # the float model's name or folder
    origin: Origin | None = None  # Checkpoints of 0.2.1 have none.
    settings: dict[str, Any]
    samples: int  # how many it was calibrated on
    left_in_float: dict[str, str]  # each matrix's name, and why
    splits: dict[str, Split] = {}  # parameters that became layers, beyond those that every conversion cuts
    attributes: dict[str, bool | int | float] = {}  # what a model that rewrote its weights noted about that
    set_by_running: list[str] = []  # attributes that the model's own forward sets
    notes: list[str] = []  # what the user should know before trusting the result
    totals: dict[str, Any] = {}  # figures of the whole model
    layers: dict[str, dict[str, Any]] = {}  # figures of each converted layer


def record_of(model: nn.Module) -> Record:
    record = getattr(model, "nomac", None)
    if not isinstance(record, Record):
        raise NomacError("This model is not converted. Pass the result of nomac.quantize, calibrate or load.")
    return record
