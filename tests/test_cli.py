import json
import re
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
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


def write_rows(path, count=32):
    """A table with the tiny classifier's own answers, a quarter of them turned wrong."""
    sentences = tiny.sentences(count)
    batch = dict(tiny.tokenizer()(sentences, padding=True, return_tensors="pt"))
    labels = tiny.output(tiny.build("bert"), batch).argmax(1)
    labels[: count // 4] = 1 - labels[: count // 4]
    rows = [f"{sentence}\t{label}\n" for sentence, label in zip(sentences, labels.tolist(), strict=True)]
    path.write_text("text\tlabel\n" + "".join(rows), encoding="utf-8")


def test_accuracy_comes_with_its_intervals_at_the_age_tuned_for(run, folders, tmp_path):
    write_rows(tmp_path / "rows.tsv")
    run("calibrate", folders["bert"], "-o", "aged", "--data", "rows.tsv", "--steps", 2, "--ages", "1h,90d")
    run("calibrate", folders["bert"], "-o", "exact", "--data", "rows.tsv", "--hardware", "ideal", "--method", "absmax")
    table = run("eval", "aged", "--data", "rows.tsv")
    assert re.search(r"float +75.00%\n +95% interval +57.89% to 86.75%\n", table)
    assert re.search(r"% \+- .*\n +95% interval .*\n +against float +\S+ points\n +95% interval +-\S+ to \S+\n", table)

    result = run("report", "exact", "aged", "--data", "rows.tsv", "--json")
    exact, aged, gaps = result["quality"]["exact"], result["quality"]["aged"], result["against_first"]["aged"]
    assert aged["age"] == 90 * 86_400
    # The first checkpoint equals the float model, so the gap from it is the gap from float.
    for key in ("accuracy_gap", "accuracy_gap_low", "accuracy_gap_high"):
        assert gaps[key] == pytest.approx(aged[key])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert exact["accuracy"] == 0.75
    assert "<b>75.0%</b>accuracy<small>95% interval: 57.9% to 86.7%" in page
    assert "at an age of 90 d" in page
    assert f"{100 * gaps['accuracy_gap_low']:+.1f} to" in page.partition("Against exact")[2].partition("</table>")[0]


def test_an_embedding_model_shows_only_its_relative_error(run, text, tmp_path):
    tiny.build("bert").bert.save_pretrained("source")
    tiny.tokenizer().save_pretrained("source")
    run("calibrate", "source", "-o", "out", "--data", text, "--method", "absmax", "--samples", 8)
    assert run("eval", "out", "--data", text, "--samples", 8).splitlines()[0].split() == ["l2"]
    run("report", "out", "out", "--data", text, "--samples", 8)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "relative error of the output" in page
    assert not re.search(r"\b(KL|Agreement|top choices)\b", re.sub(r'src="[^"]*"', "", page))


def test_a_report_names_no_folder_above_and_follows_a_moved_source(run, text, tmp_path):
    private = tmp_path / "Private Person" / "secret"
    model = nomac.calibrate(tiny.save("llama", private / "source"), text, method="absmax", samples=2)
    model.nomac.notes += [
        f"Read from {private / 'source'}.",
        "See '/srv/secret/a.txt' or C:\\secret\\b.txt, and/or 1/2.",
    ]
    nomac.save(model, private / "out")
    (private / "source").rename(private / "moved")

    assert "--reference" in run("report", private / "out")
    unmeasured = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "could not be measured anew" in unmeasured
    with pytest.raises(SystemExit, match="--reference"):
        run("report", private / "out", "--data", text)
    run("report", private / "out", "--data", text, "--samples", 2, "--reference", private / "moved")
    measured = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "2 samples of text.txt" in measured
    for page in (unmeasured, measured):
        assert "a.txt&#39; or b.txt, and/or 1/2." in page
        assert not re.search(f"secret|Person|{tmp_path.name}|{text.parent.name}/", page)


def test_a_report_replaces_only_a_report(run, text, tmp_path):
    (tmp_path / "data.txt").write_bytes(text.read_bytes())
    nomac.save(nomac.calibrate(tiny.save("bert", tmp_path / "source"), text, method="absmax", samples=4), "out")
    for name in ("data.txt", "out/nomac.json", "out/nomac.safetensors", "source/model.safetensors"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(SystemExit, match="Name another file"):
            run("report", "out", "--data", "data.txt", "-o", name)
        assert (tmp_path / name).read_bytes() == before


def test_temperature_zero_takes_the_likeliest_token_whatever_the_config(run, folders, text, tmp_path):
    model = nomac.calibrate(folders["llama"], text, "ideal", method="absmax", samples=2)
    ids = tiny.tokenizer()("the film", return_tensors="pt")["input_ids"]
    for _ in range(8):
        ids = torch.cat([ids, tiny.output(model, ids)[:, -1:].argmax(-1)], 1)
    model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        repetition_penalty=5.0,
        no_repeat_ngram_size=1,
        suppress_tokens=ids[0, 2:].tolist(),
        num_return_sequences=2,
        return_dict_in_generate=True,
    )
    nomac.save(model, "out")
    likeliest = tiny.tokenizer().decode(ids[0], skip_special_tokens=True)
    assert len(likeliest.split()) > 2
    assert run("generate", "out", "the film", "--max-tokens", 8, "--json")["text"] == likeliest
    assert run("generate", "out", "the film", "--max-tokens", 8, "--temperature", 1e-3, "--json")["text"] != likeliest

    model.model.norm.weight.data.fill_(torch.nan)
    nomac.save(model, "out")
    with pytest.raises(SystemExit, match="has NaN"):
        run("generate", "out", "the film")


def test_a_report_without_data_shows_the_held_back_figure_if_there_is_one(run, tmp_path):
    model = nomac.calibrate(tiny.mlp(), tiny.vectors(), method="absmax")
    nomac.save(model, "with")
    fit, held_back = model.nomac.totals.pop("fit"), model.nomac.totals.pop("held_back")
    nomac.save(model, "without")
    assert run("report", "with", "without", "--json")["quality"] == {"with": fit, "without": {}}
    first, _, second = (tmp_path / "report.html").read_text(encoding="utf-8").partition('id="entry2"')
    assert f"Measured on {held_back} calibration samples that the fit never saw" in first
    assert "Quality was not measured" in second
