"""The analog target's accuracy on `standard`, as the mean of 3 noise seeds, beside aihwkit's own methods.

python benchmarks/analog.py DATA
"""

import statistics
import time
from functools import cache, partial

import torch
from common import DISTILBERT, GPT2, RESNET, SMOLLM, VIT, Remembering, Results, parser
from peers import aihwkit_model
from safetensors.torch import load_file

import nomac
from nomac.analog import load_hardware
from nomac.network import readers
from nomac.network.pretrained import load_pretrained

DEVICES_ALONE = load_hardware("ideal").changed(device={"kind": "pcm"}, cells={"drift_compensation": True})
OPTIONS = {
    **{rule: {"method": rule} for rule in ("absmax", "ema", "snr", "quantile", "greedy")},
    "tune": {},
    "tune, preconditioned": {"precondition": True},
    "tune on KL": {"metric": "kl"},
    "the devices' error alone": {"method": "absmax", "hardware": DEVICES_ALONE},
}
RULES = ("absmax", "ema", "snr", "quantile")
IMAGES = ("imagenet_calib", None, "imagenet", 32, None)
TEXT = ("wikitext2/valid.txt", None, "wikitext2/test.txt", 8, 256)
# The model; where and how many samples to calibrate on and to evaluate on; tokens a window; the rows.
MODELS = {
    "DistilBERT": (
        DISTILBERT,
        "sst2/train.tsv",
        256,
        "sst2/dev.tsv",
        None,
        None,
        ("absmax", "quantile", "greedy", "tune"),
    ),
    "GPT-2": (GPT2, *TEXT, ("quantile", "tune", "tune, preconditioned")),
    "SmolLM2-135M": (SMOLLM, *TEXT, ("quantile", "tune, preconditioned")),
    "ViT-B": (VIT, *IMAGES, (*RULES, "tune", "tune, preconditioned")),
    "ResNet-50": (RESNET, *IMAGES, [name for name in OPTIONS if name != "greedy"]),
    "ResNet-50, first block digital": (RESNET, *IMAGES, (*RULES, "tune", "the devices' error alone")),
}


@cache
def inputs(title):
    """The float model, its remembered outputs, and the calibration and evaluation batches."""
    name, calibration, samples, test, test_samples, length, _ = MODELS[title]
    model = load_pretrained(name, dtype=torch.float32)
    labels = arguments.data / "imagenet_labels.txt" if test == "imagenet" else None
    seen = readers.read(arguments.data / calibration, model, samples, length, calibrating=True, labelled=False)
    unseen = readers.read(
        arguments.data / test, model, test_samples, length, calibrating=False, labelled=True, labels=labels
    )
    return model, Remembering(model), list(seen), list(unseen)


def ours(title, label):
    original, reference, seen, unseen = inputs(title)
    # With `samples` set, greedy scores on all of the data, as tune learns from all of it.
    options = OPTIONS[label] | {"include_head": title == "DistilBERT", "samples": sum(map(len, seen))}
    if "first block digital" in title:
        options["exclude"] = "*.stages.0.layers.0"
    start = time.process_time()
    model = nomac.calibrate(original, seen, **options)
    seconds = time.process_time() - start
    if (title, label) == ("DistilBERT", "tune"):
        nomac.export(model, "aihwkit", arguments.out / "tune-ranges.safetensors")
    return nomac.evaluate(model, unseen, reference) | {
        "seconds": seconds,
        "history": model.nomac.totals["history"],
    }


def in_aihwkit(method):
    original, reference, seen, unseen = inputs("DistilBERT")
    if method in aihwkit_model.METHODS:
        ranges = aihwkit_model.calibrated_ranges(original, method, seen)
    else:
        ranges = load_file(arguments.out / "tune-ranges.safetensors")
    runs = [nomac.evaluate(aihwkit_model.programmed(original, ranges, seed), unseen, reference) for seed in range(3)]
    means = {key: statistics.fmean(run[key] for run in runs) for key in runs[0]}
    return means | {"spread": {key: statistics.stdev(run[key] for run in runs) for key in runs[0]}}


def with_spread(key, style):
    return lambda row: f"{row[key]:{style}} ± {row['spread'][key]:{style}}"


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    results = Results("analog", arguments)
    for title, (*_, labels) in MODELS.items():
        for label in labels:
            results.measure(f"{title}/{label}", partial(ours, title, label))
    for method in (*aihwkit_model.METHODS, "nomac's tune"):
        results.measure(f"DistilBERT in aihwkit/{method}", partial(in_aihwkit, method))

    kl, seconds = {"KL": with_spread("kl", ".3f")}, {"CPU seconds": "{seconds:.0f}"}
    accuracy = {"Accuracy": with_spread("accuracy", ".1%"), "Float": "{float_accuracy:.1%}"}
    perplexity = {"Perplexity": with_spread("perplexity", ".1f"), "Float": "{float_perplexity:.1f}"}
    results.table("DistilBERT in aihwkit/", accuracy | kl)
    for title, quality in zip(MODELS, (accuracy, perplexity, perplexity, {}, {}, {}), strict=True):
        results.table(f"{title}/", quality | kl | seconds)
