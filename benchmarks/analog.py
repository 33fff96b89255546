"""The analog target's accuracy on `standard`, as the mean of 3 chips, beside aihwkit's own methods.

Each model is calibrated from a path, as the command does it, with only the options that its row names.

python benchmarks/analog.py DATA
"""

import statistics
import time
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

import torch
from common import DISTILBERT, GPT2, RESNET, SMOLLM, VIT, Remembering, Results, parser
from peers import aihwkit_model
from safetensors.torch import load_file

import nomac
from nomac.analog import load_hardware
from nomac.data import readers
from nomac.model.pretrained import load_pretrained

CHIPS = 3
DEVICES_ALONE = load_hardware("ideal").changed(device={"kind": "pcm"}, cells={"drift_compensation": True})
RULES = ("absmax", "ema", "snr", "quantile")
TUNINGS = {f"tune, seed {seed}": {"seed": seed} for seed in range(3)}
OPTIONS = {
    **{method: {"method": method} for method in (*RULES, "greedy")},
    **TUNINGS,
    "tune": {},
    "tune, preconditioned": {"precondition": True},
    "tune on l2": {"metric": "l2"},
    "tune on KL": {"metric": "kl"},
    "the devices' error alone": {"method": "absmax", "hardware": DEVICES_ALONE},
}


@dataclass(frozen=True)
class Data:
    calibration: str
    test: str
    test_samples: int | None = None
    test_length: int | None = None
    labels: str | None = None


@dataclass(frozen=True)
class Model:
    name: str
    data: Data
    rows: tuple[str, ...]
    options: dict = field(default_factory=dict)  # of every row


SST2 = Data("sst2/train.tsv", "sst2/dev.tsv")
TEXT = Data("wikitext2/valid.txt", "wikitext2/test.txt", test_samples=8, test_length=256)
IMAGES = Data("imagenet_calib", "imagenet", test_samples=32, labels="imagenet_labels.txt")
MODELS = {
    "DistilBERT": Model(
        DISTILBERT,
        SST2,
        ("absmax", "quantile", "greedy", *TUNINGS, "tune on l2", "the devices' error alone"),
        {"include_head": True},
    ),
    "GPT-2": Model(GPT2, TEXT, ("quantile", "tune", "tune, preconditioned")),
    "SmolLM2-135M": Model(SMOLLM, TEXT, ("quantile", "tune, preconditioned"), {"seq_len": 256}),
    "ViT-B": Model(VIT, IMAGES, (*RULES, "tune", "tune, preconditioned")),
    "ResNet-50": Model(
        RESNET, IMAGES, (*RULES, "tune", "tune, preconditioned", "tune on KL", "the devices' error alone")
    ),
    "ResNet-50, first block digital": Model(
        RESNET, IMAGES, (*RULES, "tune", "the devices' error alone"), {"exclude": "*.stages.0.layers.0"}
    ),
}


@cache
def inputs(title):
    """The float model, its remembered outputs, and the batches to evaluate on."""
    model, data = load_pretrained(MODELS[title].name, dtype=torch.float32), MODELS[title].data
    labels = data.labels and arguments.data / data.labels
    path = arguments.data / data.test
    unseen = readers.read(
        path, model, data.test_samples, data.test_length, calibrating=False, labelled=True, labels=labels
    )
    return model, Remembering(model), list(unseen)


@lru_cache(maxsize=1)
def calibrated(title, label):
    """The converted model, and the CPU seconds that it took."""
    original, path = inputs(title)[0], arguments.data / MODELS[title].data.calibration
    start = time.process_time()
    model = nomac.calibrate(original, path, **OPTIONS[label], **MODELS[title].options)
    return model, time.process_time() - start


def ours(title, label):
    _, reference, unseen = inputs(title)
    model, seconds = calibrated(title, label)
    figures = nomac.evaluate(model, unseen, reference, seeds=CHIPS)
    return figures | {"seconds": seconds, "history": model.nomac.totals["history"]}


def ours_in_aihwkit(label):
    model, seconds = calibrated("DistilBERT", label)
    file = arguments.out / "ranges.safetensors"
    file.unlink(missing_ok=True)
    nomac.export(model, "aihwkit", file)
    return in_aihwkit(load_file(file)) | {"seconds": seconds}


def aihwkits_own(method):
    """On the rows that nomac calibrates on."""
    original = inputs("DistilBERT")[0]
    seen, _ = readers.read_calibration(arguments.data / SST2.calibration, original, None, None, labelled=False)
    return in_aihwkit(aihwkit_model.calibrated_ranges(original, method, seen))


def in_aihwkit(ranges):
    original, reference, unseen = inputs("DistilBERT")
    chips = (aihwkit_model.programmed(original, ranges, seed) for seed in range(CHIPS))
    return averaged([nomac.evaluate(chip, unseen, reference) for chip in chips])


def averaged(runs):
    keys = ("accuracy", "float_accuracy", "kl")
    means = {key: statistics.fmean(run[key] for run in runs) for key in keys}
    return means | {"spread": {key: statistics.stdev(run[key] for run in runs) for key in keys}}


def with_spread(key, style):
    return lambda row: f"{row[key]:{style}} ± {row['spread'][key]:{style}}"


def print_mean_of_tunings(results, prefix):
    saved = results.saved()
    if all(prefix + label in saved for label in TUNINGS):
        mean = with_spread("accuracy", ".2%")(averaged([saved[prefix + label] for label in TUNINGS]))
        print(f"Accuracy over tune's {len(TUNINGS)} seeds: {mean}", end="\n\n")


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    results = Results("analog", arguments)
    for method in aihwkit_model.METHODS:
        results.measure(f"DistilBERT in aihwkit/{method}", partial(aihwkits_own, method))
    for title, model in MODELS.items():
        for label in model.rows:
            results.measure(f"{title}/{label}", partial(ours, title, label))
            if title == "DistilBERT" and label.startswith("tune"):
                results.measure(f"DistilBERT in aihwkit/{label}", partial(ours_in_aihwkit, label))

    kl, seconds = {"KL": with_spread("kl", ".3f")}, {"CPU seconds": "{seconds:.0f}"}
    accuracy = {"Accuracy": with_spread("accuracy", ".1%"), "Float": "{float_accuracy:.1%}"}
    perplexity = {"Perplexity": with_spread("perplexity", ".1f"), "Float": "{float_perplexity:.1f}"}
    results.table("DistilBERT in aihwkit/", accuracy | kl)
    print_mean_of_tunings(results, "DistilBERT in aihwkit/")
    for title, quality in zip(MODELS, (accuracy, perplexity, perplexity, {}, {}, {}), strict=True):
        results.table(f"{title}/", quality | kl | seconds)
        print_mean_of_tunings(results, f"{title}/")
