"""Tensors as devices dump them."""

import numpy as np
import pytest
from building import Net, file_of
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tfl2jax
from tfl2jax import InputError
from tfl2jax.testing.dumps import read_samples


def spec_of(type, shape=(1, 3)):
    net = Net()
    return tfl2jax.inspect(file_of(net.returning(net.input(type, shape, name="x")))).inputs[0]


def table(values, separator=",", heading="", end="\n"):
    rows = np.reshape(values, (len(values), -1)).tolist()
    return heading + end.join(separator.join(map(repr, row)) for row in rows) + end


def c_array(values, declaration, spell=repr):
    return f"// 1 dump\n{declaration}[] = {{\n  {', '.join(map(spell, values))},\n}};\nint n = 6;"


FORMATS = {
    "raw.bin": lambda x: x.tobytes(),
    "comma.csv": lambda x: table(x).encode(),
    "excel.csv": lambda x: table(x, ";", "a;b;c\r\n", "\r\n").replace(".", ",").encode("utf-8-sig"),
    "tabs.txt": lambda x: table(x, "\t", "layer 3 of 9\n\n", "\n\n").encode("utf-16"),
    "column.txt": lambda x: table(x.ravel()).encode(),
    "spaces.log": lambda x: table(x, "  ").encode(),
    "nested.json": lambda x: repr(x.tolist()).encode(),
    "numbers.cc": lambda x: c_array(x.ravel().tolist(), "const T /* 2 */ x").encode(),
    "xxd.h": lambda x: c_array(x.tobytes(), "unsigned char x", hex).encode(),
}


@pytest.mark.parametrize("name", FORMATS)
@given(data=st.data(), type=st.sampled_from(["int8", "uint8", "int16", "int64", "float32"]))
def test_every_format_gives_the_values_back(name, tmp_path_factory, data, type):
    values = data.draw(arrays.arrays(type, (data.draw(st.integers(1, 3)), 1, 3)))
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(FORMATS[name](values))
    np.testing.assert_array_equal(read_samples(path, spec_of(type)), values, strict=True)


@pytest.mark.parametrize(
    "text",
    [
        ",0,1,2\n0,1,-2,3\n1,4,5,6\n",
        "row,0,1,2\n0,1,-2,3\n1,4,5,6",
        "sample,a,b,c\n1,1,-2,3\n2,4,5,6",
        '"1","-2","3",\n"4","5","6",\n,,,\n',
        "[[ 1. -2.  3.]\n [ 4.  5.  6.]]",
        "# made by numpy\n1.000e+00 -2.000e+00 3.000e+00\n4 5 6",
        "0x01 0xFE 0x03 0x04 0x05 0x06",
        "float x[2][3] = {{1.f, -2.0f, 3}, {4, 5u, +6}};",
    ],
)
def test_tables_as_tools_print_them(text, tmp_path):
    (tmp_path / "x.txt").write_text(text)
    read = read_samples(tmp_path / "x.txt", spec_of("int8"))
    assert read.tolist() == [[[1, -2, 3]], [[4, 5, 6]]]


def test_numbered_columns_are_a_heading_with_a_warning(tmp_path):
    (tmp_path / "x.csv").write_text("0,1,2,3\n9,8,7,6\n")
    with pytest.warns(UserWarning, match="for a heading"):
        assert read_samples(tmp_path / "x.csv", spec_of("int8", (4,))).tolist() == [[9, 8, 7, 6]]


def test_a_free_length_takes_the_whole_file(tmp_path):
    np.zeros(10, np.float32).tofile(tmp_path / "x")
    assert read_samples(tmp_path / "x", spec_of("float32", (None, None, 2))).shape == (1, 1, 5, 2)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.bin", "12345678", r"has 4 values \(8 bytes\).*has 3 values \(6 bytes\)"),
        ("x.bin", "123", "3 bytes, but each value .* has 2"),
        ("x.csv", "", "has 0 values"),
        ("x.csv", "1,2,3\n4 ... 6", r"line 2 has '\.\.\.'"),
        ("x.csv", "7,2,x\n4,5,6", "line 1 has 'x'"),
        ("x.csv", "1,2,70000", "70000, which .* cannot hold"),
        ("x.c", "int a[] = {1}; int b[] = {2};", "2 arrays"),
    ],
)
def test_errors_name_the_file_and_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_samples(tmp_path / name, spec_of("int16"))
