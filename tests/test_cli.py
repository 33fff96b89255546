import json
import re
import subprocess
import sys

import pytest
import tiny
from PIL import Image
from torch import nn

import nomac
from nomac.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder. Returns what it printed, or raises SystemExit with its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nomac", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        if exit.value.code:
            raise SystemExit(exit.value.code if isinstance(exit.value.code, str) else printed.err)
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return run


def test_a_language_model_goes_through_every_command(run, folders, text, tmp_path):
    summary = run("quantize", folders["llama"], "-o", "shift", "--samples", 8, "--bits", 4, "--exclude", "*.o_proj")
    assert "model.layers.{0,1}.self_attn.o_proj: excluded" in summary
    assert "lm_head: the output head" in summary
    assert re.search(r"perplexity +kl +agreement\nfloat +\d", run("eval", "shift", "--data", text))
    streamed = run("generate", "shift", "the film", "--max-tokens", 5)
    assert streamed.strip() == run("generate", "shift", "the film", "--max-tokens", 5, "--json")["text"]
    assert streamed.startswith("the film")

    record = run(
        "calibrate",
        folders["llama"],
        "-o",
        "analog",
        "--data",
        text,
        "--steps",
        10,
        "--ages",
        "1h,1d",
        "--json",
    )
    assert record["settings"]["ages"] == [3600, 86_400]
    rows = run(
        "eval",
        "analog",
        "--data",
        text,
        "--hardware",
        "standard",
        "--hardware",
        "ideal",
        "--ages",
        "0,1y",
        "--json",
    )
    assert [(row["hardware"], row["age"] > 0) for row in rows] == [
        (name, old) for name in ("standard", "ideal") for old in (False, True)
    ]
    assert rows[3]["kl"] < 1e-6 < rows[0]["kl"] < rows[1]["kl"]
    assert "standard at 1 h" in run("eval", "analog", "--data", text, "--seeds", 2, "--register-bits", 6)

    run(
        "export",
        "analog",
        "--to",
        "spice",
        "-o",
        "tile.cir",
        "--layer",
        "model.layers.1.mlp.up_proj",
        "--tile",
        0,
        0,
    )
    assert "up_proj" in (tmp_path / "tile.cir").read_text()
    quality = run("report", "shift", "analog", "--json")["quality"]
    page = (tmp_path / "report.html").read_text()
    assert f"{quality['shift']['kl']:.3g}" in page
    assert page.index("Comparison") < page.index("Where the bits go") < page.index("Quality against age")
    assert not re.search(r"(src|href)=\"(?!data:|#)", page)


@pytest.mark.parametrize("verb", ["quantize", "calibrate"])
def test_classifiers_are_scored_on_their_labels(verb, run, folders, tmp_path):
    sentences = tiny.sentences(40)
    truth = tiny.output(
        tiny.build("bert"), dict(tiny.tokenizer()(sentences, padding=True, return_tensors="pt"))
    ).argmax(1)
    truth[:10] = 1 - truth[:10]
    (tmp_path / "rows.tsv").write_text(
        "text\tlabel\n" + "".join(f"{s}\t{t}\n" for s, t in zip(sentences, truth.tolist(), strict=True))
    )
    run(verb, folders["bert"], "-o", "text", "--data", "rows.tsv")
    assert run("eval", "text", "--data", "rows.tsv", "--json")["float_accuracy"] == 0.75

    for name in ("negative", "positive"):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (20, 20), "red").save(tmp_path / "images" / name / "a.png")
    run(verb, folders["vit"], "-o", "vision", "--data", "images")
    assert run("eval", "vision", "--data", "images", "--json")["float_accuracy"] == 0.5
    with pytest.raises(SystemExit, match="does not generate"):
        run("generate", "vision", "hello")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize {llama} -o out --data absent.txt", "no file or folder at absent.txt"),
        ("quantize ./absent -o out", "no model folder"),
        ("quantize no-such-owner/no-such-model -o out", "Cannot load the model"),
        ("quantize {llama} -o out --data empty.txt", "is empty"),
        ("quantize {llama} -o out --bits 5", "--bits"),
        ("quantize {llama} -o out --samples -1", "samples"),
        ("quantize {llama} -o out --method ref --target-bits 3", "are for joint"),
        ("quantize {llama} -o .", "holds other files"),
        ("calibrate {bert} -o out", "Pass --data"),
        ("calibrate {vit} -o out --data {text}", "needs a folder of images"),
        ("calibrate {llama} -o out --hardware best", "neither a file nor a preset"),
        ("calibrate {llama} -o out --ages soon", "not an age"),
        ("eval out --data {text}", "not a nomac checkpoint"),
        ("report {llama}", "not a nomac checkpoint"),
    ],
)
def test_bad_input_gives_one_message_and_no_output(arguments, message, run, folders, text, tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(SystemExit, match=message):
        run(*arguments.format(text=text, **folders).split())
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_the_process_is_quiet_when_piped_and_shows_no_traceback(folders, tmp_path):
    command = [
        sys.executable,
        "-m",
        "nomac",
        "quantize",
        folders["llama"],
        "-o",
        tmp_path / "out",
        "--samples",
        "2",
    ]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    assert (done.returncode, done.stderr, json.loads(done.stdout)["target"]) == (0, "", "shift")
    failed = subprocess.run([*command, "--data", "absent.txt"], capture_output=True, text=True)
    assert (failed.returncode, failed.stdout, failed.stderr) == (
        1,
        "",
        "Error: There is no file or folder at absent.txt.\n",
    )


def test_help_imports_nothing_heavy():
    code = "import sys, nomac.cli; print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_names_stay_text_in_a_report(convert, run, tmp_path):
    name, model = '<script>alert("$x^$")</script>', nn.Sequential()
    model.add_module(name, tiny.mlp())
    nomac.save(convert(model, tiny.vectors(), exclude="*.4"), folder := tmp_path / '<b>"$_$')
    run("report", folder, folder)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert '<b>"' not in page
