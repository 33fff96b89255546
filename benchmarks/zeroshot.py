"""WinoGrande, PIQA and ARC-Easy through lm-eval, for the SmolLM2-135M models that shift.py saved.

python benchmarks/zeroshot.py DATA, in an environment with lm-eval and nomac
"""

from functools import partial

import lm_eval
import torch
from common import SMOLLM, Results, parser
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from safetensors.torch import load_file

import nomac
from nomac.model.pretrained import load_pretrained, load_processor

TASKS = ("winogrande", "piqa", "arc_easy")


def task(name):
    """lm-eval's own task, on a local copy of its data."""
    config = load_yaml(TaskManager().task_index[name].yaml_path)
    files = {"validation": str(arguments.data / f"zeroshot/{name}.jsonl")}
    config |= {
        "task": f"local_{name}",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files},
    }
    config |= {"training_split": None, "test_split": None, "validation_split": "validation", "tag": None}
    if name == "arc_easy":  # This copy has the prompt written out.
        config |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    return config


def build(label):
    if not label.startswith(("float", "GPTQ")):
        return nomac.load(arguments.out / label).to(torch.bfloat16)
    model = load_pretrained(SMOLLM)
    if label != "float":
        model.load_state_dict(load_file(arguments.out / f"gptq{label[6]}.safetensors"), strict=False)
    return model


def measure(label):
    model = build(label)
    harness = HFLM(model, tokenizer=load_processor(model), batch_size=16, device="cpu")
    scores = lm_eval.simple_evaluate(harness, tasks=tasks, limit=arguments.limit, bootstrap_iters=0)["results"]
    row = {name: scores[f"local_{name}"]["acc,none"] for name in TASKS}
    return row | {"mean": sum(row.values()) / len(row), "limit": arguments.limit}


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--limit", type=int, help="the first so many items of each task")
    arguments = command_line.parse_args()
    results, tasks = Results("zeroshot", arguments), [task(name) for name in TASKS]
    for label in ("float", "geo", "ref", "joint", "GPTQ, 3 bits", "GPTQ, 4 bits"):
        results.measure(f"SmolLM2-135M/{label}", partial(measure, label))
    results.table("SmolLM2-135M/", {name: f"{{{name}:.1%}}" for name in (*TASKS, "mean")})
