"""Both jobs on many kinds of model, with little data: the error, the share converted, and a reload.

python benchmarks/models.py DATA
"""

import runpy
from functools import partial
from pathlib import Path

import torch
from common import DISTILBERT, GPT2, NOMAC, RESNET, SMOLLM, VIT, Results, parser, process
from torch import nn

import nomac
from nomac.data import readers
from nomac.data.batches import batches_of
from nomac.fit.metrics import main_output
from nomac.model.pretrained import load_pretrained, load_processor

tiny = runpy.run_path(str(Path(__file__).parents[1] / "tests/tiny.py"))

WIKITEXT, SST2, IMAGES = (
    ("wikitext2/valid.txt", "wikitext2/test.txt"),
    ("sst2/train.tsv", "sst2/dev.tsv"),
    ("imagenet_calib", "imagenet"),
)
# Each model's data and how many samples of it. The first six go through the command line.
FROM_FILES = {
    SMOLLM: (WIKITEXT, 32),
    GPT2: (WIKITEXT, 32),
    "google-bert/bert-base-uncased": (SST2, 128),
    DISTILBERT: (SST2, 128),
    VIT: (IMAGES, 8),
    RESNET: (IMAGES, 8),
    "facebook/dinov2-small": (IMAGES, 32),
    "sentence-transformers/all-MiniLM-L6-v2": (SST2, 128),
}
LENGTH = 128
OPTIONS = {"quantize": {}, "calibrate": {"precondition": True, "steps": 10}}


def from_files(name):
    model, (paths, samples) = load_pretrained(name), FROM_FILES[name]
    read = partial(readers.read, model=model, seq_len=LENGTH, calibrating=False, labelled=False)
    return (
        model,
        list(read(arguments.data / paths[0], samples=samples)),
        list(read(arguments.data / paths[1], samples=samples // 4)),
    )


def t5():
    model = load_pretrained("google-t5/t5-small")
    lines = [line.split("\t")[0] for line in (arguments.data / SST2[1]).read_text().splitlines()[1:65]]
    batches = []
    for start in range(0, 64, 16):
        batch = load_processor(model)(
            [f"translate English to German: {x}" for x in lines[start : start + 16]], padding=True, return_tensors="pt"
        )
        batches.append({**batch, "decoder_input_ids": model.generate(**batch, max_new_tokens=16)})
    return model, batches[:3], batches[3:]


def whisper():
    """On seeded noise, as the data has no speech."""
    model, noise = (
        load_pretrained("openai/whisper-tiny"),
        torch.randn(3, 16_000 * 30, generator=torch.Generator().manual_seed(0)),
    )
    features = load_processor(model)(audio=list(noise.numpy() / 10), sampling_rate=16_000, return_tensors="pt")[
        "input_features"
    ]
    tokens = torch.tensor([[50258, 50259, 50359, 50363, *range(400, 460)]])
    batches = [{"input_features": x[None], "decoder_input_ids": tokens} for x in features]
    return model, batches[:2], batches[2:]


def cnn():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 32), (32, 64), (64, 64))
    ]
    batches = list(torch.randn(5, 16, 3, 32, 32))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 10)).eval(), batches[:4], batches[4:]


def random(name):
    model = tiny["build"](name)
    return model, tiny["data_for"](model, 8), tiny["data_for"](model, seed=2)


def measure(name, build):
    (original, seen, unseen), row = build(), {}
    for verb, options in OPTIONS.items():
        folder, skeleton = arguments.out / "model", original if isinstance(original, nn.Sequential) else None
        if name in list(FROM_FILES)[:6]:
            paths, samples = FROM_FILES[name]
            flags = {"data": arguments.data / paths[0], "samples": samples, "seq-len": LENGTH, **options}
            process(*NOMAC, verb, name, "-o", folder, *(f"--{k}={v}".removesuffix("=True") for k, v in flags.items()))
            model = nomac.load(folder)
        else:
            model = getattr(nomac, verb)(original, seen, **options)
        nomac.save(model, folder)
        batch = next(batches_of(unseen, model))
        assert main_output(batch.run(nomac.load(folder, skeleton))).equal(main_output(batch.run(model)))
        row |= {verb: nomac.evaluate(model, unseen, original, seeds=1)["l2"], "share": model.nomac.totals["share"]}
    return row


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    results = Results("models", arguments)
    builds = {name: partial(from_files, name) for name in FROM_FILES}
    builds |= {"google-t5/t5-small": t5, "openai/whisper-tiny": whisper, "a plain CNN, random": cnn}
    builds |= {
        f"{name.title()}, tiny and random": partial(random, name) for name in ("qwen", "gemma", "mixtral", "mamba")
    }
    with torch.no_grad():
        for name, build in builds.items():
            results.measure(f"Model/{name.rpartition('/')[2]}", partial(measure, name, build))
    results.table(
        "Model/", {"Converted": "{share:.0%}", "Error, shift": "{quantize:.3f}", "Error, analog": "{calibrate:.3f}"}
    )
