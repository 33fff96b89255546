"""Compile the Triton kernels to an H100's machine code, in each of their forms. It needs no GPU."""

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import nomac
from nomac.analog import load_hardware
from nomac.analog.kernels import gpu as tiles
from nomac.analog.layer import AnalogLayer
from nomac.numerics import gpu as shared
from nomac.shift.format import Format
from nomac.shift.kernels import Inputs, gpu_search
from nomac.shift.kernels import gpu as packed

H100, SHARED_BYTES = GPUTarget("cuda", 90, 32), 99 * 1024  # The memory is that of the smallest current cards.


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return H100


def compile_only(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_BYTES, (compiled.name, compiled.metadata.shared)


triton.runtime.driver.set_active(Driver())
shared.launch = packed.launch = gpu_search.launch = tiles.launch = compile_only
source, cpu = nn.Linear(576, 64), torch.device("cpu")

shared.mix(torch.ones(2, 576), torch.ones(2, 576), 576, 9)
for options, bits, dtype in (({}, 8, torch.bfloat16), ({"method": "geo", "bits": 4}, 16, torch.float32)):
    matrix = nomac.quantize(source, device="cpu", **options).matrix
    kernel = packed.Kernel(matrix, Inputs.exact(576, bits)._replace(passes=9), torch.zeros(64), cpu)
    for tokens in (1, 8, 64):
        kernel(torch.ones(tokens, 576, dtype=dtype), 1, (tokens,))

floats, octets = torch.ones(32, 64), torch.ones(64, dtype=torch.uint8)
for strides in (1, 16):
    costs = torch.ones(strides, 16, 3)
    gpu_search.search(floats, floats, floats, costs, Format().levels, 2, 1, floats, octets, octets, floats)

for searching, tokens, transfer in ((False, 64, []), (True, 8, [-1, 0, 1])):
    layer = AnalogLayer(source, "layer", load_hardware("standard").changed(adc={"transfer": transfer}))
    layer.searching = searching
    slopes = torch.ones(2, 3 * tokens, 64, dtype=torch.bfloat16) if searching else None
    tiles.multiply(torch.ones(1, tokens, 576), layer._work(cpu, 0), torch.ones(tokens, 64), slopes)
