"""Fit a trained network, without retraining, to hardware with no digital multipliers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nomac.runtime import forks

if TYPE_CHECKING:
    from nomac.analog.convert import calibrate, configure
    from nomac.checkpoint import load, save
    from nomac.decoding import compile_decoding
    from nomac.errors import NomacError
    from nomac.evaluation import evaluate
    from nomac.exports import export
    from nomac.shift.convert import quantize

__all__ = ["NomacError", "calibrate", "compile_decoding", "configure", "evaluate", "export", "load", "quantize", "save"]

# Imported on first use, so that `nomac --help` does not wait for torch.
_HOMES = {
    "NomacError": "errors",
    "calibrate": "analog.convert",
    "compile_decoding": "decoding",
    "configure": "analog.convert",
    "evaluate": "evaluation",
    "export": "exports",
    "load": "checkpoint",
    "quantize": "shift.convert",
    "save": "checkpoint",
}

forks.prepare()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nomac' has no attribute {name!r}")
    return getattr(import_module(f"nomac.{_HOMES[name]}"), name)
