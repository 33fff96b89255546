"""What the benchmarks share: their arguments, a file of finished rows, and Markdown tables."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import initialization

from nomac.fit.metrics import main_output

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
SMOLLM_360 = "HuggingFaceTB/SmolLM2-360M"
GPT2 = "openai-community/gpt2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
RESNET = "microsoft/resnet-50"
NOMAC = (sys.executable, "-m", "nomac")
PEERS = Path(__file__).parent / "peers"


def parser(description, data=True):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("data", type=Path, help="the data folder that docs/benchmarks.md describes")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="where results are kept")
    parser.add_argument("--only", nargs="*", default=["*"], metavar="GLOB", help="measure only these rows")
    parser.add_argument("--again", action="store_true", help="measure rows that already have a result")
    return parser


class Results:
    """Rows by name. Each is saved as it finishes, so a benchmark resumes where it stopped."""

    def __init__(self, name, arguments):
        arguments.out.mkdir(parents=True, exist_ok=True)
        self.path, self.arguments, self.names = arguments.out / f"{name}.json", arguments, []

    def saved(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def measure(self, name, function):
        self.names.append(name)
        wanted = any(fnmatch(name, pattern) for pattern in self.arguments.only)
        if wanted and (self.arguments.again or name not in self.saved()):
            row = function()
            print(name, row, file=sys.stderr, flush=True)
            self.path.write_text(json.dumps(self.saved() | {name: row}, indent=1))

    def table(self, prefix, columns):
        """Print the rows under `prefix`. `columns` maps a heading to a format string, or a function of the row."""

        def cell(row, style):
            try:
                return style(row) if callable(style) else style.format(**row)
            except KeyError:
                return ""

        saved = self.saved()
        lines = [[prefix.rstrip("/"), *columns], ["---"] * (1 + len(columns))]
        for name in self.names:
            if name.startswith(prefix) and name in saved:
                lines.append([name.removeprefix(prefix), *(cell(saved[name], style) for style in columns.values())])
        if len(lines) > 2:
            print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def start(*command, threads=None, **pipes):
    settings = {"OMP_NUM_THREADS": str(threads or torch.get_num_threads()), "PYTHONPATH": str(PEERS.parents[1] / "src")}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | pipes
    return subprocess.Popen(list(map(str, command)), env=os.environ | settings, text=True, **pipes)


def finish(child):
    """Wait for a process, and return its peak megabytes."""
    peak = 0
    while child.poll() is None:
        peak = max(peak, peak_megabytes(child.pid))
        time.sleep(0.02)
    assert child.returncode == 0, child.args
    return peak


def peak_megabytes(pid="self"):
    """The high-water mark of a process's resident memory, on Linux. That of `wait4` would include its parent's."""
    fields = Path(f"/proc/{pid}/status").read_text().split()
    return int(fields[fields.index("VmHWM:") + 1]) / 1024 if "VmHWM:" in fields else 0


def process(*command, threads=None):
    """A whole command's seconds and peak megabytes."""
    began = time.perf_counter()
    megabytes = finish(start(*command, threads=threads))
    return time.perf_counter() - began, megabytes


def random_llama(folder, **shape):
    """Save a Llama with random bf16 weights, by default of 7B's shape, and a tokenizer that makes each byte a token."""
    if (folder / "tokenizer_config.json").exists():
        return folder
    with initialization.no_init_weights():
        model = transformers.LlamaForCausalLM._from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.02) if parameter.ndim > 1 else parameter.data.fill_(1)
    model.tie_weights()
    model.save_pretrained(folder, max_shard_size="1GB")
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: k for k, letter in enumerate(sorted(letters))}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return folder


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


class Remembering(torch.nn.Module):
    """A float model that computes each batch once, however many models are compared with it."""

    def __init__(self, model, folder=None):
        """With a `folder`, outputs are kept there for later runs."""
        super().__init__()
        self.model, self.outputs, self.folder = model, {}, folder

    def forward(self, **batch):
        key = hashlib.sha256(batch[self.model.main_input_name].contiguous().numpy()).hexdigest()
        if self.folder and (self.folder / key).exists():
            return load_file(self.folder / key)["output"]
        if key not in self.outputs:
            self.outputs[key] = main_output(self.model(**batch))
            if self.folder:
                self.folder.mkdir(exist_ok=True)
                save_file({"output": self.outputs[key]}, self.folder / key)
        return self.outputs[key]
