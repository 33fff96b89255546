"""Match the simulator to a chip, tune in simulation, and finish with greedy on the chip.

No silicon is used. aihwkit's torch tile stands in for the chip, with noise that nomac is not told of.
To run on a real chip, replace `AihwkitChip` with your driver. It needs: pip install --no-deps aihwkit
"""

from pathlib import Path

import torch
from aihwkit.inference import PCMLikeNoiseModel
from aihwkit.simulator.configs import TorchInferenceRPUConfig
from aihwkit.simulator.configs.utils import BoundManagementType, NoiseManagementType
from aihwkit.simulator.tiles import TorchInferenceTile
from transformers import AutoModelForCausalLM

import nomac
from nomac.analog import Bench, TileName, load_hardware, match_hardware
from nomac.data.sampling import sample_text

# What a data sheet would say. The noise of `standard` is only a placeholder here.
DATA_SHEET = load_hardware("standard").changed(tile={"rows": 512, "columns": 4096})


class AihwkitChip:
    def __init__(self, output_noise: float = 0.07, programming_noise: float = 0.6) -> None:
        self.config, self.tiles = TorchInferenceRPUConfig(), {}
        forward = self.config.forward
        forward.inp_res, forward.out_res, forward.out_bound, forward.out_noise = 254, 254, 10.0, output_noise
        forward.noise_management, forward.bound_management = NoiseManagementType.NONE, BoundManagementType.NONE
        self.config.pre_post.input_range.enable, self.config.pre_post.input_range.init_from_data = True, 0
        self.config.noise_model = PCMLikeNoiseModel(prog_noise_scale=programming_noise)
        self.config.drift_compensation, self.config.mapping.weight_scaling_omega = None, 0.0

    def program(self, tile: TileName, weights: torch.Tensor) -> None:
        self.tiles[tile] = TorchInferenceTile(*weights.shape, self.config, bias=False).eval()
        self.tiles[tile].set_weights(weights)
        self.tiles[tile].program_weights()

    def set_range(self, tile: TileName, alpha: float) -> None:
        self.tiles[tile].set_input_range(alpha)

    def multiply(self, tile: TileName, x: torch.Tensor) -> torch.Tensor:
        return self.tiles[tile](x)


def true_weight_noise(chip: AihwkitChip) -> float:
    """Only a stand-in can be asked this."""
    weights, tile = (0.3 * torch.randn(512, 512)).clamp(-1, 1), TileName("truth", 0, 0)
    chip.program(tile, weights)
    return (chip.tiles[tile].get_weights()[0] - weights).std().item()


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    chip = AihwkitChip()
    hardware = match_hardware(chip, like=DATA_SHEET)
    Path("matched.toml").write_text(hardware.to_toml())
    print(f"Output noise: found {hardware.noise.output:.4f}, true {chip.config.forward.out_noise:.4f}")
    print(f"Weight noise: found {hardware.device.noise:.4f}, true {true_weight_noise(chip):.4f}")

    original = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    text = sample_text(original, samples=64, length=64, seed=0)
    seen, unseen = text[:48].split(4), text[48:].split(4)
    bench = Bench(chip, repeats=3, budget=6000, journal="journal.json")
    for name, options in {
        "quantile": {"method": "quantile"},
        "tune, then greedy on the chip": {"method": "greedy", "start": "tune", "steps": 50, "chip": bench},
    }.items():
        model = nomac.calibrate(original, seen, "matched.toml", **options)
        print(f"KL on the chip with {name}: {nomac.evaluate(model, unseen, original, chip=chip)['kl']:.3f}")
    print(*model.nomac.notes)


if __name__ == "__main__":
    main()
