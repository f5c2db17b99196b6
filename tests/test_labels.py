"""Label files, as people save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfl2jax import InputError
from tfl2jax.media.labels import as_labels, read_labels

NAMES = ["café", "tabby, tabby cat", "7 up"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r", " \r\n"])
def test_labels_as_editors_save_them(encoding, newline, tmp_path):
    labels = ["café", "", "form\x0cfeed", "猫"]
    (tmp_path / "l").write_bytes((newline.join(labels) + 2 * newline).encode(encoding))
    assert read_labels(tmp_path / "l") == labels


@pytest.mark.parametrize(
    "text",
    [
        "  café \n\ttabby, tabby cat\n7 up",
        '"café"\n"tabby, tabby cat"\n"7 up"\n',
        'café,,\n"tabby, tabby cat",,\n7 up,,\n,,\n',
        "0 café\n1 tabby, tabby cat\n2 7 up",
        "0: café\n\n1: tabby, tabby cat\n\n2: 7 up",
        "0\tcafé\n1\ttabby, tabby cat\n2\t7 up",
        "id;name\n0;café\n1;tabby, tabby cat\n2;7 up",
        'index,mid,display_name\n0,/m/1,café\n1,/m/2,"tabby, tabby cat"\n2,/m/3,7 up',
        'Classes\n\nName,ID,note\n7 up,2.0,a\ncafé,0.0,b\n"tabby, tabby cat",1.0,c',
        ',label\n0,café\n1,"tabby, tabby cat"\n2,7 up',
        json.dumps(NAMES),
        json.dumps(dict(reversed(list(enumerate(NAMES))))),
    ],
)
def test_lists_tables_and_json(text, tmp_path):
    (tmp_path / "l").write_text(text, "utf-8")
    assert read_labels(tmp_path / "l") == NAMES


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0\n1\n2", ["0", "1", "2"]),
        ("1 euro\n2 euros", ["1 euro", "2 euros"]),
        ("0 person\n2 car", ["person", "", "car"]),
    ],
)
def test_numbers_count_only_if_they_rise_from_zero(text, labels, tmp_path):
    (tmp_path / "l").write_text(text)
    assert read_labels(tmp_path / "l") == labels


@given(st.lists(st.from_regex(r"[a-zé猫]([a-z ,'0-9]*[a-z])?", fullmatch=True), min_size=2))
def test_numbering_changes_nothing(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "labels"
    for lines in (names, [f"{n} {name}" for n, name in enumerate(names)]):
        path.write_text("\n".join(lines), "utf-8")
        assert read_labels(path) == names


@pytest.mark.parametrize(
    ("content", "cause"), [("café".encode("cp1252"), "UTF-8"), (b"\n\n", "no labels")]
)
def test_a_bad_file_is_named_with_the_cause(content, cause, tmp_path):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"names.txt.*{cause}"):
        read_labels(tmp_path / "names.txt")


def test_a_mapping_goes_from_numbers_to_names():
    assert as_labels({2: "c", 0: "a"}) == ["a", "", "c"]
    with pytest.raises(InputError, match="numbers of their classes as keys"):
        as_labels({"a": 0})
