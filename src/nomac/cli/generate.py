import math
from typing import Annotated, Any

from typer import Argument, Option

from nomac.cli.options import Device, Folder, Json, show
from nomac.errors import NomacError

# The entries of a generation config that frame the text or say how to hold its cache. The others can change which
# token is chosen.
_FRAME = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "stop_strings")
_CACHE = ("use_cache", "cache_implementation", "cache_config")
_ONE_TEXT = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_COLDEST = 1e-20  # Below this, sampling takes the likeliest token anyway, or overflows.


def generate(
    folder: Folder,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[
        float, Option(min=0, help="0 always takes the likeliest token. Above 0, the model's own settings apply too.")
    ] = 0.0,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Seed of the sampling.")] = 0,
    compile: Annotated[
        bool, Option(help="Compile first. Takes a while and a C++ compiler, then decodes faster.")
    ] = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Continue a prompt with a converted language model, printing as it goes."""
    import torch
    from transformers import TextStreamer

    import nomac
    from nomac.decoding import compile_decoding
    from nomac.model.pretrained import context_length, require_processor
    from nomac.runtime.device import choose_device

    if not math.isfinite(temperature):
        raise NomacError(f"--temperature must be a finite number, not {temperature}.")
    place = choose_device(device)
    model: Any = nomac.load(folder).to(place)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise NomacError(f"{folder} holds a {type(model).__name__}, which does not generate text.")
    tokenizer = require_processor(model)
    tokens = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False, verbose=False).to(place)
    length = tokens["input_ids"].shape[1]
    room = context_length(model, None, length + max_tokens) - length
    if not length or room < 1:
        raise NomacError("The prompt is empty." if not length else "The prompt fills all of the model's positions.")

    if temperature < _COLDEST:
        model.generation_config = _likeliest(model)
    else:
        model.generation_config.update(do_sample=True, temperature=temperature, **_ONE_TEXT)
    if compile:
        compile_decoding(model)
    torch.manual_seed(seed)
    streamer = None if as_json else TextStreamer(tokenizer, skip_special_tokens=True)
    stopping = {"tokenizer": tokenizer} if model.generation_config.stop_strings else {}
    with torch.inference_mode():
        output = model.generate(
            **tokens, max_new_tokens=room, logits_processor=[_refuse_nan], streamer=streamer, **stopping
        )
    if as_json:
        show({"text": tokenizer.decode(output[0], skip_special_tokens=True)}, "", as_json)


def _likeliest(model: Any) -> Any:
    """The model's generation config, less all that could take another token than the likeliest."""
    from transformers import GenerationConfig

    kept = [*_FRAME, *_CACHE]
    if model.config.is_encoder_decoder:
        kept.append("forced_bos_token_id")  # It is the decoder's prompt, and may name the language to write in.
    return GenerationConfig(**{name: getattr(model.generation_config, name, None) for name in kept})


def _refuse_nan(tokens: Any, scores: Any) -> Any:
    if scores.isnan().any():
        raise NomacError("The model's output has NaN, so it has no likeliest token.")
    return scores
