"""What a model looks like, and that a file's text stays text."""

import re
from xml.etree import ElementTree

import pytest
from building import Net, file_of, quantized_net

import tfl2jax
from tfl2jax import cli, diagram, ir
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
    for shown in (
        loaded(hostile),
        tfl2jax.inspect(hostile),
        compare(loaded(hostile), against="float"),
    ):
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


def test_the_ops_are_listed_with_their_keys_shapes_and_weights():
    file = file_of(quantized_net())
    for shown in (tfl2jax.load(file), tfl2jax.inspect(file)):
        (listing,) = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>").iter("details")
        first = [cell.text for cell in list(listing.iter("tr"))[1]]
        weights = "int8[4, 3, 3, 3], int32[4]"
        assert first == ["0", "CONV_2D", "3", "features", "int8[1, 3, 3, 4]", weights]
        assert "open" in listing.attrib


def test_a_long_list_is_folded_and_cut():
    net = Net()
    last = net.input("float32", (1,))
    for _ in range(700):
        last = net.add("ABS", last)
    page = tfl2jax.inspect(file_of(net.returning(last)))._repr_html_()
    assert "<details>" in page
    assert "200 more" in page
    assert ">t700<" in page


def test_signature_names_are_shown_and_are_the_results_keys():
    net = Net()
    x = net.input("float32", (1,), name="serving_default_x:0")
    first, second = net.add("ABS", x, name="call:1"), net.add("NEG", x, name="call:0")
    names = ir.Signature("serve", 0, {"pixels": x}, {"size": first})
    file = file_of(net.returning(first, second), signatures=(names,))
    for shown in (model := tfl2jax.load(file), tfl2jax.inspect(file)):
        assert "'pixels' = 'serving_default_x:0'" in repr(shown)
        assert ">pixels<" in shown._repr_html_()
    for result in (model([2]), model.predict([[2]])):
        assert {k: x.item() for k, x in dict(result).items()} == {"size": 2, "call:0": -2}


def test_a_unique_part_of_a_key_selects_a_tensor():
    file = file_of(quantized_net())
    assert tfl2jax.load(file, outputs=[" FEAT"]).outputs[0].key == "features"
    with pytest.raises(tfl2jax.InputError, match=r"several keys: 'conv/weights'.*'conv/bias'"):
        tfl2jax.load(file, outputs=["conv"])
