"""Where to compute."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from nomac.errors import NomacError

GPU = "cuda"


def choose_device(name: str | torch.device, distributed: bool = False) -> torch.device:
    """`auto` is a GPU where torch has one and Triton is installed. Under torchrun, each rank takes its own."""
    gpus = torch.get_device_module(GPU)
    if name == "auto":
        name = GPU if gpus.is_available() and find_spec("triton") else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != GPU or not (index or "0").isdecimal():
        raise NomacError(f"The device must be auto, cpu, {GPU} or one such as {GPU}:1, not {name}.")
    if not gpus.is_available():
        raise NomacError(f"torch {torch.__version__} finds no GPU. Use the device cpu.")
    if not find_spec("triton"):
        raise NomacError("The GPU kernels need Triton. Run pip install triton, or use the device cpu.")
    number = int(index or (os.environ.get("LOCAL_RANK", "0") if distributed else gpus.current_device()))
    if number >= gpus.device_count():
        raise NomacError(f"There is no {GPU}:{number}, as this machine has {gpus.device_count()} GPUs.")
    return torch.device(GPU, number)


def free_bytes(device: torch.device) -> int:
    return torch.get_device_module(GPU).mem_get_info(device)[0]


def gpu_kernels(module: str) -> Any:
    """A module of nomac that imports Triton, which only a GPU's users have."""
    return import_module(f"nomac.{module}")
