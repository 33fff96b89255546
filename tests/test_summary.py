from nomac.record import Record
from nomac.summary import left_in_float, some_of


def lines_for(names):
    left = dict.fromkeys(names, "excluded")
    return left_in_float(Record(target="shift", source=None, settings={}, samples=0, left_in_float=left))


def test_many_names_are_cut_to_a_few_and_a_count():
    assert some_of("abc") == "a, b, c"
    assert some_of("abcdefg", 2) == "a, b and 5 more"


def test_layers_left_in_float_are_named_together():
    assert lines_for(["h.0.fc1", "h.2.fc1", "head", ""]) == ["h.{0,2}.fc1, head, the model: excluded"]
    assert lines_for(f"h.{block}.fc1" for block in range(80)) == ["h.{0..79}.fc1: excluded"]


def test_the_line_stays_short_for_thousands_of_layers():
    (line,) = lines_for(f"h.{block}.experts.{expert}" for block in range(0, 120, 2) for expert in range(128))
    assert len(line) < 500
    assert line.endswith("and 120 more: excluded")
