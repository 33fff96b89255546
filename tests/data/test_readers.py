import bz2
import gzip
import json
import lzma
import math
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
import transformers
from PIL import Image
from tokenizers import processors

import nomac
from nomac.data import readers
from nomac.data.readers import jsonfiles, windows
from nomac.data.readers.images import open_image
from nomac.data.readers.rows import read_rows
from nomac.data.readers.tables import read_numbers
from nomac.data.readers.text import read_text
from nomac.model.pretrained import load_pretrained

ROWS = [('a "good" café, 电影', "1"), ("bad; very", "0"), ("the film", "1")]
CSV = 'text,label\n"a ""good"" café, 电影",1\nbad; very,0\nthe film,1\n'
RECORDS = [{"text": text, "label": int(label)} for text, label in ROWS]
CHAT = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "is good"}]
SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def bert(folders):
    return load_pretrained(folders["bert"])


@pytest.fixture(scope="module")
def llama(folders):
    return load_pretrained(folders["llama"])


@pytest.fixture(scope="module")
def vit(folders):
    return load_pretrained(folders["vit"])


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def lines(records):
    return "\n".join(map(json.dumps, records))


def table(path):
    return [(*row.parts, str(row.label)) for row in read_rows(path, 1000, class_folders=True)]


def read(path, model, samples=None, seq_len=None, **options):
    return list(readers.read(path, model, samples, seq_len, calibrating=False, labelled=True, **options))


def words_in(batches):
    """Each sample's tokens as a text, without padding."""
    samples = [ids for batch in batches for ids in batch.kwargs["input_ids"].tolist()]
    return [" ".join(tiny.tokenizer().convert_ids_to_tokens([token for token in ids if token])) for ids in samples]


def with_tokenizer(model, folder, tokenizer=None):
    model.config.save_pretrained(folder / "model")
    (tokenizer or tiny.tokenizer()).save_pretrained(folder / "model")
    model.name_or_path = str(folder / "model")
    return model.eval()


def small(kind, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**config))


def classifier(folder, *classes):
    return with_tokenizer(tiny.build("bert", id2label=dict(enumerate(classes))), folder)


def labels_of(column, model, folder, **options):
    path = write(folder, "labels.csv", "text,label\n" + "".join(f'good,"{label}"\n' for label in column))
    return read(path, model, **options)[0].labels.tolist()


def workbook(path, *sheets):
    """The least that makes an .xlsx file."""

    def cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    numbers = range(1, len(sheets) + 1)
    names = "".join(f'<sheet name="s{n}" sheetId="{n}" r:id="r{n}"/>' for n in numbers)
    links = "".join(f'<Relationship Id="r{n}" Type="{office}/worksheet" Target="worksheets/{n}.xml"/>' for n in numbers)
    root = f'<Relationship Id="r" Type="{office}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets>{names}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for number, rows in enumerate(sheets, 1):
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{number}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")
    return path


def parquet(path, columns, features=None):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)
    return path


# Bytes and text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    path = write(tmp_path, "rows.csv", CSV.replace("\n", newline).encode(encoding))
    assert read_text(path) == CSV
    assert table(path) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("text", ["café crème", "it\u2019s “good”…", "€ 20", "Größe", "señor", "25 °C"])
def test_windows_1252_and_utf_8_are_told_apart(text, encoding, tmp_path):
    for before in ("", "the film is good\n" * 30_000):
        assert read_text(write(tmp_path, "a.txt", (before + text + "\n").encode(encoding))) == before + text + "\n"


@pytest.mark.parametrize("text", ["é", "电", "Ã©", "℃㎡№", '<meta charset="windows-1252"> é', "\x1b[31mé\x1b[0m"])
def test_odd_utf_8_is_still_utf_8(text, tmp_path):
    assert read_text(write(tmp_path, "a.txt", text)) == text


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(suffix, module, tmp_path):
    assert table(write(tmp_path, f"a.csv{suffix}", module.compress(CSV.encode("utf-16")))) == ROWS
    assert table(write(tmp_path, f"a.jsonl{suffix}", module.compress(lines(RECORDS).encode()))) == ROWS
    assert read_text(write(tmp_path, f"a{suffix}", module.compress(CSV.encode()))) == CSV


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(nomac.NomacError, match="over 1 GiB"):
        read_text(tmp_path / "big.txt")


def test_half_an_emoji_is_one_unknown_character(bert, llama, tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "a \\ud83d"}\n{"messages": [{"role": "user", "content": "\\ude00"}]}')
    assert words_in(read(path, bert)) == ["a <unk>", "<unk>"]
    assert words_in(read(path, llama)) == ["a <unk> <unk>"]


# Tables


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", 'Text;LABEL\n"a ""good"" café, 电影";1\n"bad; very";0\nthe film;1\n'),
        ("rows.CSV", "Reviews, May\n\n" + CSV.replace("0\n", "0\n\n,\n")),
        ("rows.csv", "sep=,\n" + CSV.replace("text,label", " Sentence , label,")),
        ("rows.csv", unicodedata.normalize("NFD", CSV).replace("the film", "the\N{NO-BREAK SPACE}film")),
        ("rows.tsv", 'label\ttext\n1\ta "good" café, 电影\n0\tbad; very\n1\tthe film'),
        ("rows.tsv", CSV.replace(",l", "\tl").replace(",1", "\t1").replace(",0", "\t0")),
        ("rows.jsonl", "\n\n".join(json.dumps({"Text": text, "label": int(label)}) for text, label in ROWS)),
        (
            "rows.jsonl",
            lines({key: t, "label": n} for key, (t, n) in zip(("text", "content", "prompt"), ROWS, strict=True)),
        ),
        ("rows.jsonl", lines([*RECORDS, {"text": None, "label": 1}, {"text": math.nan}, {}])),
        ("rows.jsonl", json.dumps(RECORDS)),
        ("rows.json", lines(RECORDS)),
        ("rows.json", json.dumps(RECORDS)),
        ("rows.json", json.dumps(RECORDS, indent=2)),
        ("rows.json", json.dumps({"version": 2, "data": RECORDS})),
        ("rows.json", json.dumps(dict(enumerate(RECORDS)))),
        ("rows.json", json.dumps({"columns": ["text", "label"], "index": [0, 1, 2], "data": ROWS})),
        ("rows.json", json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]})),
        ("rows.json", json.dumps({key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]})),
    ],
)
def test_tables_as_people_save_them(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(jsonfiles, "_BLOCK", 7)
    assert table(write(tmp_path, name, content)) == ROWS


def test_parquet_pairs_and_stray_quotes(tmp_path):
    assert table(parquet(tmp_path / "a.parquet", {"text": [text for text, _ in ROWS], "label": [1, 0, 1]})) == ROWS
    assert table(write(tmp_path, "a.csv", "premise,hypothesis,label\na,b,1\n")) == [("a", "b", "1")]
    assert table(write(tmp_path, "a.tsv", 'text\tlabel\n"so good\t1\nbad"\t0\n')) == [('"so good', "1"), ('bad"', "0")]


def test_spreadsheets(tmp_path):
    rows = [["Reviews"], ["Text", "Label"], *([text, int(label)] for text, label in ROWS)]
    assert table(workbook(tmp_path / "a.xlsx", [["About this file"]], rows)) == ROWS
    with pytest.raises(nomac.NomacError, match="sheets 's1' and 's2'"):
        table(workbook(tmp_path / "a.xlsx", rows, rows))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "phrase,label\ngood,1\n", "no text column"),
        ("a.csv", "text,label\ngood, very,1\n", "line 2: 3 fields"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "line 3"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("a.csv", "text,label\ngood,maybe\n", "'maybe' names none"),
        ("a.csv", "text,label\ngood,1\nbad,2\n", "'2' names none"),
        ("a.csv", "text,label\ngood,1\nbad,-1\n", "-1 may be a class"),
        ("a.csv", "text,label\ngood,1\nTotal,\n", "none for the text 'Total'"),
        ("a.csv", "text,label\ngood,1\nTotal,1\n,\n", "line 3, is a row of totals"),
        ("a.jsonl", '{"text": "a"}\n{oops\n', "line 2, is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"line 2, has the columns \['body'\]"),
        ("a.jsonl", '{"text": {"en": "a"}}', "line 1, has .* which is no text"),
        ("a.jsonl", '{"text": "a", "label": [0, 1]}', "has several for 'a'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "part that is not text"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2, is not JSON"),
        ("a.json", "[1, 2]", "where a JSON object or a text belongs"),
        ("a.parquet", "text", "not a Parquet"),
        ("a.xlsx", "text", "not a spreadsheet"),
        ("a.conll", "film O\n", "a word a line"),
        ("a.txt.gz", gzip.compress(b"the film " * 99, mtime=0)[:-9], "Cannot read"),
        ("a.txt", "这部电影非常好看".encode("gbk"), "gb18030. Save it as UTF-8"),
        ("a.txt", "très déçu, 电影 ".encode() + b"\xe9 a", "UTF-8 with some bytes"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        ("a.txt", " \n", "empty"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, message, bert, tmp_path):
    with pytest.raises(nomac.NomacError, match=message):
        read(write(tmp_path, name, content), bert)


def test_tables_of_numbers(tmp_path):
    def numbers(content):
        return read_numbers(write(tmp_path, "a.csv", content), ("x", "y"))

    assert numbers("x,y\n0,0\n\n1.5,\u22122e1\n") == numbers("Y;X\n0;0\n-20;1,5\n") == [[0, 1.5], [0, -20]]
    assert read_numbers(workbook(tmp_path / "a.xlsx", [["x"], [0], [1.5]]), ("x",)) == [[0, 1.5]]
    for content, message in (
        ('x,y\n"1,234",5\n', "thousands"),
        ("x;y\n1.234;0,5\n", "thousands"),
        ("x,y\n1", "line 2"),
    ):
        with pytest.raises(nomac.NomacError, match=message):
            numbers(content)


def test_folders_of_text_files(bert, llama, tmp_path):
    files = {
        "negative/1.txt": "bad\nfilm",
        "positive/2.txt": "good",
        "README.md": "not",
        ".hidden": "not",
        "a.png": "not",
    }
    for name, content in files.items():
        write(tmp_path, name, content)
    assert words_in(read(tmp_path, llama)) == ["bad film good"]
    (batch,) = read(tmp_path, bert)
    assert (words_in([batch]), batch.labels.tolist()) == (["bad film", "good"], [0, 1])
    write(tmp_path, "more.jsonl", '{"text": "the"}')
    assert words_in(read(tmp_path, llama)) == ["bad film good the"]


@pytest.mark.parametrize("name", ["line.txt", "rows.csv", "rows.json"])
def test_memory_follows_what_is_used(name, bert, tmp_path):
    text = "the film is good " * 100
    contents = {"line.txt": text * 10_000, "rows.csv": "text\n" + f"{text}\n" * 10_000}
    path = write(tmp_path, name, contents.get(name) or json.dumps([{"text": text}] * 10_000))
    read(write(tmp_path, "imports.txt", "a"), bert)
    tracemalloc.start()
    try:
        (batch,) = read(path, bert, samples=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert words_in([batch]) == [("the film is good " * 16).strip()]
    assert peak < path.stat().st_size / 3


# Conversations and replies


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "the film", "chosen": CHAT},
        {"conversations": [{"from": "human", "value": "the film"}, {"from": "gpt", "value": "is good"}]},
        {"messages": [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]},
        {"messages": repr(CHAT)},
        CHAT,
    ],
)
def test_conversations_go_through_the_chat_template(record, llama, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {{ '.,'[(m.role == 'user') | int] }} {% endfor %}"
    path = write(tmp_path, "a.jsonl", lines([record]))
    assert words_in(read(path, with_tokenizer(tiny.build("llama"), tmp_path, tokenizer))) == ["the film , is good ."]
    assert words_in(read(path, llama)) == ["the film is good"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "the film", "completion": "is good"},
        {"instruction": "the", "input": "film", "output": "is good"},
        {"instruction": "the film", "input": "", "output": "is good"},
        {"source": "the film", "target": "is good"},
        {"prompt": "the film", "response": "is good", "tokens": 4, "conversation": "c7"},
    ],
)
def test_replies_are_kept(record, bert, llama, tmp_path):
    path = write(tmp_path, "a.jsonl", lines([record]))
    assert words_in(read(path, llama)) == words_in(read(path, bert)) == ["the film is good"]


def test_a_translator_gets_the_reply_as_its_target(tmp_path):
    model = with_tokenizer(tiny.build("t5"), tmp_path)
    (batch,) = read(write(tmp_path, "a.csv", "source,target\nthe film,good\na,not very bad\n"), model)
    good, *others = tiny.tokenizer()("good not very bad")["input_ids"]
    assert batch.labels.tolist() == [[good, -100, -100], others]
    own = model(batch.kwargs["input_ids"], batch.kwargs["attention_mask"], labels=batch.labels).logits
    torch.testing.assert_close(batch.run(model).logits[batch.labels >= 0], own[batch.labels >= 0])

    (batch,) = read(write(tmp_path, "a.txt", "the film"), model)
    assert batch.labels is None and batch.run(model).logits.shape[:2] == (1, 2)


# Labels


@pytest.mark.parametrize(
    "labels", [("1", "0"), ("1.0", "0.0"), ("1E+00", "0e0"), ("positive", "Negative"), ("POSITIVE", "0")]
)
def test_labels_may_be_numbers_or_names(labels, bert, tmp_path):
    (batch,) = read(write(tmp_path, "a.csv", "text,label\nvery good,{}\nbad,{}\n".format(*labels)), bert)
    assert batch.labels.tolist() == [1, 0]
    assert batch.kwargs["attention_mask"].tolist() == [[1, 1], [1, 0]]


def test_a_column_of_labels_has_one_reading(bert, tmp_path):
    stars = classifier(tmp_path, "1", "2", "3")
    for column in ("123", "012", ["1.0", "2.0", "3.0"]):
        assert labels_of(column, stars, tmp_path) == [0, 1, 2]
    assert labels_of("120", stars, tmp_path, samples=1) == [1]
    with pytest.raises(nomac.NomacError, match="'1' may be the index of the class '2'"):
        labels_of("12", stars, tmp_path)
    with pytest.raises(nomac.NomacError, match="'0' names none"):
        labels_of("0123", stars, tmp_path)

    assert labels_of(["1.0", "0.0"], bert, tmp_path, labels=write(tmp_path, "names.txt", "1\n0\n")) == [0, 1]
    assert labels_of([1, -1], bert, tmp_path, labels=write(tmp_path, "names.txt", "-1\n1\n")) == [1, 0]
    assert labels_of([1, -1, 0], bert, tmp_path) == [1, -100, 0]


def test_parquet_labels_go_by_the_names_in_the_schema(bert, tmp_path):
    def labels(model, *names):
        features = {"text": {"_type": "Value"}, "label": {"_type": "ClassLabel", "names": names}}
        path = parquet(tmp_path / "a.parquet", {"text": ["a"] * 3, "label": [0, 1, -1]}, features)
        return read(path, model)[0].labels.tolist()

    assert labels(bert, "positive", "negative") == labels(bert, "pos", "neg") == [1, 0, -100]
    assert labels(classifier(tmp_path, "LABEL_0", "LABEL_1"), "spam", "ham") == [0, 1, -100]
    with pytest.raises(nomac.NomacError, match="'spam' names none"):
        labels(bert, "spam", "ham")


def test_each_word_is_scored_at_its_first_token(bert, tmp_path):
    tagger = with_tokenizer(small("BertForTokenClassification", **SMALL, id2label={0: "O", 1: "B-X"}), tmp_path)
    words, tags = [["the", "film.", "is"], ["good"]], [["O", "B-X", "O"], ["B-X"]]
    records = [{"tokens": own, "ner_tags": its} for own, its in zip(words, tags, strict=True)]
    features = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["B-X", "O"]}}}
    paths = [
        write(tmp_path, "a.jsonl", lines(records)),
        write(tmp_path, "b.jsonl", lines(record | {"text": "not split alike"} for record in records)),
        write(tmp_path, "a.tsv", "text\tlabels\nthe film. is\tO B-X O\ngood\tB-X"),
        write(tmp_path, "b.tsv", f"tokens\ttags\n{words[0]}\t[0, 1, 0]\n{words[1]}\t[1]"),
        parquet(tmp_path / "a.parquet", {"tokens": words, "ner_tags": [[1, 0, 1], [0]]}, features),
    ]
    for path in paths:
        assert read(path, tagger)[0].labels.tolist() == [[0, 1, -100, 0], [1, -100, -100, -100]]
    with pytest.raises(nomac.NomacError, match="one label to each text"):
        read(paths[0], bert)
    with pytest.raises(nomac.NomacError, match="has 1 for the 2 words"):
        read(write(tmp_path, "a.csv", "text,label\nthe film,0\n"), tagger)


# Tokens


@pytest.mark.parametrize(
    ("kind", "side", "pad"),
    [("GPT2", "left", 0), ("GPT2", "right", 1), ("GPT2", "right", None), ("Bert", "left", 0), ("FNet", "right", 0)],
)
def test_padding_changes_no_output(kind, side, pad, tmp_path):
    tokenizer, texts = tiny.tokenizer(), ["the film is very good", "not bad", "a"]
    tokenizer.padding_side = side
    model = small(f"{kind}ForSequenceClassification", **SMALL, pad_token_id=pad, initializer_range=0.3)
    batches = read(write(tmp_path, "a.txt", "\n".join(texts)), with_tokenizer(model, tmp_path, tokenizer))
    alone = [model(torch.tensor([tokenizer(text)["input_ids"]])).logits for text in texts]
    torch.testing.assert_close(torch.cat([batch.run(model).logits for batch in batches]), torch.cat(alone))


def test_rows_fit_the_positions_that_roberta_has(tmp_path):
    model = small("RobertaForSequenceClassification", **SMALL, max_position_embeddings=64, pad_token_id=1)
    path = write(tmp_path, "a.txt", "the " * 99)
    (batch,) = read(path, with_tokenizer(model, tmp_path))
    assert batch.kwargs["input_ids"].shape == (1, 62) and batch.run(model).logits.isfinite().all()
    with pytest.raises(nomac.NomacError, match="only 62 positions"):
        read(path, model, seq_len=64)


def test_text_is_cut_into_evenly_spaced_windows(llama, text):
    tokens = torch.tensor(tiny.tokenizer()(read_text(text))["input_ids"])
    (batch,) = readers.read(text, llama, 4, 10, calibrating=True, labelled=False)
    count = len(tokens) // 10
    assert batch.kwargs["input_ids"].equal(tokens[: 10 * count].view(-1, 10)[[k * count // 4 for k in range(4)]])
    with pytest.raises(nomac.NomacError, match="only 64 positions"):
        read(text, llama, seq_len=65)


def test_evaluation_takes_the_last_part_of_a_text(llama, tmp_path):
    path = write(tmp_path, "a.txt", "the film is good not bad")
    assert words_in(read(path, llama, seq_len=4)) == ["the film is good", "not bad"]


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "text\n")])
def test_a_long_text_is_sampled_from_end_to_end(name, header, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_PIECE", 400)
    path = write(tmp_path, name, header + "the\n" * 4000 + "bad\n" * 4000)
    assert words_in(read(path, llama, samples=2, seq_len=2)) == ["the the", "bad bad"]


@pytest.mark.parametrize("start", ["</s>", "</s> <s>"])
def test_windows_start_as_the_tokenizer_starts_a_text(start, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    model = with_tokenizer(tiny.build("llama"), tmp_path, tokenizer)
    batches = read(write(tmp_path, "a.txt", "the film is good"), model, seq_len=2 + len(start.split()))
    assert words_in(batches) == [f"{start} the film", f"{start} is good"]


def test_spare_samples_are_not_among_those_for_calibration(bert, llama, text, tmp_path):
    (chosen,), (spare,) = readers.read_calibration(text, llama, 4, 32, labelled=False)
    assert (len(chosen), len(spare)) == (4, 16)
    assert not set(words_in([chosen])) & set(words_in([spare]))
    assert readers.read_calibration(text, llama, 10_000, 32, labelled=False)[1] == []

    chosen, spare = readers.read_calibration(write(tmp_path, "a.txt", "a\nis\nthe\nnot\na"), bert, 2, None, False)
    assert (words_in(chosen), words_in(spare)) == (["a", "the"], ["is", "not"])


# Images


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    picture = Image.new("RGB", (16, 32), (200, 40, 40))
    picture.paste((40, 40, 200), (0, 16, 16, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "turned.JPEG", exif=exif, quality=100, subsampling=0)
    picture.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    for name in ("turned.JPEG", "cmyk.jpg"):
        image = open_image(tmp_path / name)
        assert image.size == (16, 32)
        assert (*image.getpixel((4, 4)), *image.getpixel((4, 28))) == pytest.approx((200, 40, 40, 40, 40, 200), abs=3)
    for mode, colour, seen in (("L", 90, 90), ("RGBA", (0, 0, 0, 0), 255), ("I;16", 90 * 257, 90)):
        Image.new(mode, (4, 4), colour).save(tmp_path / "flat.png")
        assert open_image(tmp_path / "flat.png").getpixel((0, 0)) == (seen,) * 3


@pytest.mark.parametrize(
    ("suffix", "kind", "black", "white"),
    [
        *((suffix, "<u2", 0, 65535) for suffix in ("png", "pgm", "tif", "jp2")),
        ("tif", ">u2", 0, 65535),
        *(("tif", "i4", 0, white) for white in (255, 65535, 3 * 10**8)),
        ("tif", "i4", -1000, 2000),
        *(("tif", "f4", 0, white) for white in (1, 255)),
        ("pfm", "f4", -1, 1),
    ],
)
def test_deep_images_keep_their_greys(suffix, kind, black, white, tmp_path):
    Image.fromarray(np.linspace(black, white, 4).astype(kind)[None]).save(tmp_path / f"ramp.{suffix}")
    assert np.asarray(open_image(tmp_path / f"ramp.{suffix}"))[0, :, 0].tolist() == [0, 85, 170, 255]


def test_no_image_is_passed_over(vit, tmp_path):
    kinds = {"a.jfif": "JPEG", "b.jp2": "JPEG2000", "c.tga": "TGA", "d": "PNG", "e.jpg_large": "JPEG"}
    for name, kind in kinds.items():
        Image.new("RGB", (8, 8)).save(tmp_path / name, kind)
    for junk in ("notes.txt", "boxes.xml", "LICENSE", "features.h5"):
        write(tmp_path, junk, "junk")
    assert sum(map(len, read(tmp_path, vit))) == 5
    assert [sum(map(len, group)) for group in readers.read_calibration(tmp_path, vit, 2, None, False)] == [2, 3]
    write(tmp_path, "f.heic", b"\0\0\0\x18ftypheic")
    with pytest.raises(nomac.NomacError, match=r"f\.heic is not a readable image"):
        read(tmp_path, vit)


def test_image_labels_come_from_names_and_not_from_folder_order(vit, tmp_path):
    root = tmp_path / "images"
    (root / "Positive").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(root / "Positive/a.JPEG")
    for junk in (".DS_Store", "Positive/._a.JPEG", "Positive/Thumbs.db"):
        write(root, junk, "junk")
    assert read(root, vit)[0].labels.tolist() == [1]

    (root / "Positive").rename(root / "n02")
    with pytest.raises(nomac.NomacError, match="Pass --labels"):
        read(root, vit)
    assert read(root, vit, labels=write(tmp_path, "names.txt", "n01 cat\nn02 dog, hound\n"))[0].labels.tolist() == [1]
    write(root, "n02/b.png", "not a picture")
    with pytest.raises(nomac.NomacError, match=r"b\.png is not a readable image"):
        read(root, vit)
