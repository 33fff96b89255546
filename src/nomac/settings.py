"""The options of `quantize` and `calibrate`. Python keywords and command-line options both come from here."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_serializer, model_validator

from nomac.ages import ages_in

ExportForm = Literal["transformers", "memory", "registers", "aihwkit", "aihwkit-lightning", "spice"]
Ages = Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(ages_in)]
Patterns = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
DEVICE_HELP = "cpu, cuda, or one GPU such as cuda:1. auto takes a GPU where there is one."
# Far beyond what any calibration needs, and low enough that a slip of the finger is refused.
MOST_SAMPLES, MOST_TOKENS = 1_000_000, 2**20


def _option(default: Any, help: str, **bounds: Any) -> Any:
    return Field(default, description=help, **bounds)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    samples: int | None = _option(None, "How many text windows, rows or images to calibrate on.", ge=0, le=MOST_SAMPLES)
    seq_len: int | None = _option(None, "Tokens in a text window, and at most in a row.", ge=2, le=MOST_TOKENS)
    include: Patterns = _option([], "Convert only layers whose names match this glob. Repeatable.")
    exclude: Patterns = _option([], "Leave layers whose names match this glob in float. Repeatable.")
    include_head: bool = _option(False, "Convert a Hugging Face model's output head too.")
    seed: int = _option(0, "Seed of every random choice.", ge=0, lt=2**31)
    device: Annotated[str, BeforeValidator(str)] = _option("auto", DEVICE_HELP)
    # These two change where the work is done and not its result, so a checkpoint does not record them.
    work_dir: Path | None = _option(
        None, "Keep finished blocks here, out of memory and ready to resume from. By default beside DIR.", exclude=True
    )
    distributed: bool = _option(False, "Share the work among torch.distributed's ranks.", exclude=True)


class ShiftSettings(Settings):
    method: Literal["joint", "ref", "geo"] = _option("joint", "The solver. ref and geo are ORP's own.")
    bits: Literal[2, 3, 4] = _option(3, "Bits of a weight's code.")
    act_bits: Literal[4, 6, 8, 16] = _option(8, "Bits of an activation.")
    act_scale: Literal["token", "static"] = _option("token", "A scale for each token, or one for a layer.")
    bases: Literal[1, 2] = _option(2, "One basis is the smallest datapath, two the most accurate.")
    lattice: Literal["best", "pot", "orp"] = _option(
        "best", "With joint. pot: powers of two only. orp: those, with a zero. best: two-term sums at 4 bits."
    )
    hadamard: bool = _option(True, "With joint, mix each layer's inputs. Takes adders on the chip.")
    target_bits: float | None = _option(None, "Mix code widths to store at most this many bits a weight.", gt=0)
    refine: bool = _option(False, "Fit the float scales and biases end to end. Slower, and more accurate.")

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.method != "joint" and (self.target_bits or self.lattice != "best"):
            raise ValueError(f"target_bits and lattice are for joint, not for {self.method}")
        return self


class AnalogSettings(Settings):
    method: Literal["tune", "greedy", "snr", "quantile", "ema", "absmax"] = _option(
        "tune", "How to choose each tile's DAC range."
    )
    precondition: bool = _option(False, "Centre, scale and mix the inputs where that helps. Takes logic on the chip.")
    centre: bool = _option(True, "Let --precondition subtract each channel's mean.")
    scale: bool = _option(True, "Let --precondition scale each channel.")
    hadamard: bool = _option(True, "Let --precondition mix the channels.")
    start: Literal["tune", "snr", "quantile", "ema", "absmax"] | None = _option(
        None, "The ranges that greedy or tune begin with."
    )
    quantile: float = _option(0.99995, "The share of input magnitudes that quantile keeps unclipped.", gt=0, le=1)
    snr: float = _option(20.0, "The columns' mean SNR against output noise, in dB, for snr.", ge=-20, le=100)
    inputs: Literal["data", "fitted"] = _option(
        "data", "Take first ranges from the data, or from draws of the distribution that fits it best."
    )
    fit_adc: bool = _option(False, "Set each ADC's range from its tile's outputs.")
    metric: Literal["kl", "hidden", "l2", "snr", "accuracy", "perplexity"] | Callable[..., Any] | None = _option(
        None,
        "What greedy and tune improve. By default kl for logits at each token, hidden for a text classifier, else l2.",
    )
    step: float = _option(0.7, "The factor by which greedy tightens a range.", gt=0, lt=1)
    max_steps: int = _option(16, "How often greedy may tighten one range.", ge=1, le=1000)
    resample: bool = _option(True, "In greedy, sample each layer's inputs anew once earlier layers are done.")
    steps: int = _option(50, "The most gradient steps that tune takes.", ge=1, le=100_000)
    ages: Ages = _option([], "Tune for all these ages of the chip, such as 1h,1d,1y.", max_length=32)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.start and self.method not in ("tune", "greedy"):
            raise ValueError(f"start is for tune and greedy, not for {self.method}")
        if self.start == self.method:
            raise ValueError("tune cannot start from itself")
        if self.metric == "accuracy" and "tune" in (self.method, self.start):
            raise ValueError("accuracy has no gradient for tune to follow; use it with greedy")
        if self.ages and "tune" not in (self.method, self.start):
            raise ValueError("ages are for tune; other methods use the hardware's age")
        return self

    @field_serializer("metric")
    def _name_metric(self, metric: Any) -> str | None:
        return getattr(metric, "__name__", "custom") if callable(metric) else metric
