import re
import shutil
import subprocess

import pytest
import tiny
import torch

import nomac
from nomac.analog import load_hardware
from nomac.analog.exports.spice import netlist
from nomac.analog.hardware.config import Wires
from nomac.analog.simulator.circuit import effective_conductances

needs_ngspice = pytest.mark.skipif(not shutil.which("ngspice"), reason="ngspice is not installed")


def simulate(path):
    printed = subprocess.run(["ngspice", "-b", path], capture_output=True, text=True, check=True).stdout
    return torch.tensor([float(value) for value in re.findall(r"^i\(vout\S+\) = (\S+)", printed, re.M)]).double()


@needs_ngspice
@pytest.mark.parametrize(
    ("columns", "rows", "wires"),
    [
        (32, 32, Wires(word_line=2, bit_line=5, driver=100, sense=50)),
        (64, 64, Wires(word_line=2, bit_line=5, driver=100, sense=50)),
        (5, 19, Wires(word_line=30, bit_line=0, sense=10)),
        (1, 1, Wires(word_line=300, bit_line=500)),
        (9, 2, Wires(word_line=0, bit_line=0)),
    ],
)
def test_currents_match_ngspice(columns, rows, wires, tmp_path):
    generator = torch.Generator().manual_seed(0)
    cells = (torch.rand(columns, rows, generator=generator).double() * 30 - 2).clamp(min=0)
    volts = torch.rand(rows, generator=generator).double() * 0.2
    (tmp_path / "tile.cir").write_text("\n".join(["* tile", *netlist(cells[None], volts, wires), ""]))
    currents = effective_conductances(cells, wires) @ volts * 1e-6
    torch.testing.assert_close(currents, simulate(tmp_path / "tile.cir"), rtol=1e-4, atol=0)


@needs_ngspice
def test_an_exported_tile_gives_the_layers_output_and_its_name_stays_text(tmp_path):
    source = torch.nn.Sequential()
    source.add_module(name := 'a"\nshell touch x', tiny.mlp(12, 6)[0])
    wires = {"model": "kirchhoff", "word_line": 40, "bit_line": 60, "driver": 200}
    hardware = load_hardware("ideal").changed(device={"kind": "pcm"}, wires=wires)
    x = tiny.vectors(12)
    model = nomac.calibrate(source, x, hardware, method="absmax")
    nomac.export(model, "spice", tmp_path / "tile.cir", input=x[0][0])
    assert "\nshell" not in (tmp_path / "tile.cir").read_text()

    positive, negative = simulate(tmp_path / "tile.cir").view(2, 6)
    layer = model.get_submodule(name)
    y = (positive - negative) / (0.2 * 25e-6) * layer.input_range[0] * layer.matrix.abs().amax(1) + layer.bias
    torch.testing.assert_close(y.float(), model(x[0][0]), rtol=1e-3, atol=1e-3)
    assert not model(x[0]).allclose(nomac.configure(model, hardware.changed(wires={"model": "none"}))(x[0]), rtol=0.01)


@pytest.mark.parametrize("preset", ["standard", "reram-cmo"])
def test_wires_of_no_resistance_change_nothing(preset):
    x, plain = tiny.vectors(), load_hardware(preset).changed(wires={"model": "none"})
    model = nomac.calibrate(tiny.mlp(48, 20)[0], x, plain, method="absmax")
    wanted = model.effective()[0]
    nomac.configure(model, plain.changed(wires={"model": "kirchhoff", "word_line": 0, "bit_line": 0}))
    torch.testing.assert_close(model.effective()[0], wanted, rtol=0, atol=1e-4)
