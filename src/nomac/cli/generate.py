from typing import Annotated, Any

from typer import Argument, Option

from nomac.cli.options import Device, Folder, Json, show
from nomac.errors import NomacError


def generate(
    folder: Folder,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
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
    from nomac.network.device import choose_device
    from nomac.network.pretrained import context_length, require_processor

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

    if compile:
        compile_decoding(model)
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    streamer = None if as_json else TextStreamer(tokenizer, skip_special_tokens=True)
    with torch.inference_mode():
        output = model.generate(**tokens, **sampling, max_new_tokens=room, num_beams=1, streamer=streamer)
    if as_json:
        show({"text": tokenizer.decode(output[0], skip_special_tokens=True)}, "", as_json)
