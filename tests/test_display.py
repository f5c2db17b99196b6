"""What a model looks like, and that a file's text stays text."""

import re
from xml.etree import ElementTree

import pytest
from building import Net, file_of

import tfl2jax
from tfl2jax import cli, diagram
from tfl2jax.testing import compare

HOSTILE = '<script>alert("x")</script>\n\x1b[2J\\"]; evil -> edge &amp;'


@pytest.fixture(scope="module")
def hostile():
    net = Net()
    x = net.input("float32", (1, 2), name=HOSTILE)
    return file_of(net.returning(net.add(f"CUSTOM:{HOSTILE}", x, name=HOSTILE + "!")))


def loaded(file):
    return tfl2jax.load(file, custom_ops={HOSTILE: abs})


def test_names_stay_text_in_html(hostile):
    for shown in (loaded(hostile), compare(loaded(hostile), against="float")):
        page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
        assert not list(page.iter("script"))
        assert 'CUSTOM:<script>alert("x")</script>\\n\\x1b[2J' in "".join(page.itertext())


def test_names_stay_text_in_graphviz(hostile):
    lines = diagram.to_dot(loaded(hostile)._plan.graph).splitlines()[1:-1]
    assert len(lines) == 5
    assert all(
        re.fullmatch(r'  n\d (-> n\d|\[label="([^"\\]|\\.)*", shape=\w+\]);', x) for x in lines
    )


def test_names_stay_text_in_a_terminal(hostile, tmp_path, capsys):
    (path := tmp_path / "model.tflite").write_bytes(hostile)
    for command in (["inspect", "--json"], ["inspect"], ["run"]):
        cli.main([*command, str(path)])
    text = "".join(
        [
            *capsys.readouterr(),
            repr(loaded(hostile)),
            repr(compare(loaded(hostile), against="float")),
        ]
    )
    assert "<script>" in text
    assert "\x1b" not in text
    assert "</script>\n" not in text


def test_a_large_model_is_summarised():
    net = Net()
    values = [net.input("float32", (1,))]
    for _ in range(300):
        values.append(net.add("RELU", values[-1], shape=(1,)))
    model = tfl2jax.load(file_of(net.returning(*values)))
    assert len(repr(model).splitlines()) < 24
    picture = ElementTree.fromstring(diagram.to_svg(model._plan.graph))
    counts = [re.fullmatch(r"(\d* ?)RELU", title.text) for title in picture.iter("title")]
    assert sum(int(count[1] or 1) for count in counts if count) == 300
    assert len(picture.findall("rect")) < 40
