"""Option strings, mappings and settings flatbuffers, and what each option does."""

import dataclasses
import warnings

import flatbuffers
import jax
import numpy as np
import pytest
from building import dense_net, file_of, quantized_net
from checking import DIGITS, assert_equal, output_of, start_python
from hypothesis import given
from hypothesis import strategies as st

import tfl2jax
from tfl2jax import BackendError, OptionError, Options
from tfl2jax.backends import Backend
from tfl2jax.options import KEYS
from tfl2jax.testing import samples

QUANTIZED = file_of(quantized_net())
DENSE = file_of(dense_net([[1 + 2**-15, 1]], [0]))


def test_no_options():
    assert len(KEYS) == 28
    assert Options() == Options.parse("") == Options.parse(None)
    assert Options().backends == ()
    assert Options()["infer-output-shape"] is True


@pytest.mark.parametrize(
    "source",
    [
        "backends=GpuAcc,CpuAcc,CpuRef,number-of-threads=4,enable-fast-math=true",
        " enable-fast-math = TRUE , number-of-threads = 4u , backends = GpuAcc , CpuAcc, CpuRef,",
        "\ufeffbackends=GpuAcc,CpuAcc,CpuRef\r\nnumber_of_threads=4\r\nEnable-Fast-Math=1\r\n",
        {
            "number-of-threads": 4,
            "enable-fast-math": True,
            "backends": ["GpuAcc", "CpuAcc", "CpuRef"],
        },
    ],
)
def test_each_key_reaches_only_its_backends(source):
    options = Options.parse(source)
    assert options.backends == ("GpuAcc", "CpuAcc", "CpuRef")
    assert options["number-of-threads"] == 4
    assert options.for_backend("CpuAcc") == {"number-of-threads": 4, "enable-fast-math": True}
    assert options.for_backend("GpuAcc") == {"enable-fast-math": True}
    assert options.for_backend("CpuRef") == {}


def test_unlisted_and_unknown_backends():
    options = Options.parse({"backends": "CpuRef", "number-of-threads": 2, "Mine": {"Option1": 42}})
    assert options.for_backend("CpuAcc") == {}
    assert options.for_backend("Mine") == {"Option1": 42}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("number-of-thread=2", "Did you mean 'number-of-threads'"),
        ("number-of-threads=65", "from 0 to 64"),
        ("enable-fast-math=maybe", "true, false"),
        ("enable-fast-math", "has no value"),
        ("logging-severity=loud", "one of trace"),
        (b"\xff\xff\xff\xff", "not TFLiteSettings"),
        (7, "not int"),
    ],
)
def test_bad_options(source, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(source)


@given(
    st.binary(max_size=60)
    | st.lists(st.sampled_from([*KEYS, *"=,;1 "]) | st.text(max_size=3)).map("".join)
)
def test_any_text_or_bytes_parse_or_raise_an_option_error(source):
    with warnings.catch_warnings(action="ignore"):
        try:
            options = Options.parse(source)
        except OptionError:
            return
    assert isinstance(options.backends, tuple)


def settings(table):
    """A flatbuffer from `{slot: value}`, made without our own schema."""
    builder = flatbuffers.Builder()

    def build(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        children = {slot: build(x) for slot, x in value.items() if isinstance(x, dict | str)}
        builder.StartObject(17)
        for slot, x in value.items():
            if slot in children:
                builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
            else:
                (builder.PrependBoolSlot if x is True else builder.PrependInt32Slot)(slot, x, 0)
        return builder.EndObject()

    builder.Finish(build(table))
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("table", "text"),
    [
        (
            {15: {0: "GpuAcc,CpuAcc", 1: True, 2: "number-of-threads = 3, debug-data=1"}},
            "backends=GpuAcc,CpuAcc,enable-fast-math=1,number-of-threads=3,debug-data=1",
        ),
        ({0: 2, 2: {0: True}, 10: {0: True}}, "backends=GpuAcc,CpuAcc,reduce-fp32-to-fp16=1"),
        ({0: 2, 2: {0: True, 3: 1}}, "backends=GpuAcc"),
        ({6: {0: 2}}, "backends=CpuAcc,number-of-threads=2"),
        ({0: 4, 4: {0: 5, 1: 4}}, "backends=CpuAcc,number-of-threads=5,reduce-fp32-to-fp16=1"),
    ],
)
def test_settings_flatbuffers(table, text):
    assert Options.parse(settings(table)) == Options.parse(text)


def test_the_first_available_backend_wins():
    cpu = jax.devices("cpu")[0]
    for backends, chosen in [
        ("EthosNPU, cpuref ,CpuAcc", "CpuRef"),
        (["gpu:99", "cpu"], "CpuAcc"),
        (cpu, "CpuAcc"),
    ]:
        model = tfl2jax.load(DENSE, backends=backends, options="backends=TpuAcc")
        assert (model.backend, model.device) == (chosen, cpu)
    with pytest.warns(UserWarning, match="Did you mean 'CpuAcc'"):
        assert tfl2jax.load(DENSE, backends="CpuAc,CpuRef").backend == "CpuRef"
    with pytest.raises(BackendError, match=r"'gpu:99': JAX finds no such device"):
        tfl2jax.load(DENSE, backends="gpu:99")


def test_a_key_without_a_counterpart_warns():
    with pytest.warns(UserWarning, match=r"does nothing.*jax\.profiler") as caught:
        tfl2jax.load(DENSE, options="enable-internal-profiling=1")([[1, 2]])
    assert len(caught) == 1
    assert "FULLY_CONNECTED_0" in lowered("").as_text(debug_info=True)


def lowered(options):
    return jax.jit(tfl2jax.load(DENSE, options=options)).lower(np.float32([[1, 2]]))


def for_a_gpu(options):
    traced = jax.jit(tfl2jax.load(DENSE, options=options)).trace(np.float32([[1, 2]]))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_less_precision_changes_floats_and_never_integers():
    assert "HIGHEST" in for_a_gpu("")
    assert "HIGHEST" in lowered("backends=CpuRef,enable-fast-math=1").as_text()
    assert "HIGHEST" not in for_a_gpu("backends=CpuAcc,enable-fast-math=1")
    assert tfl2jax.load(DENSE, options="reduce-fp32-to-fp16=1")([[1, 0]]).item() == 1
    assert tfl2jax.load(DENSE)([[1, 0]]).item() > 1
    exact, loose = (
        tfl2jax.load(QUANTIZED, options=o) for o in ("", "enable-fast-math=1,reduce-fp32-to-fp16=1")
    )
    (x,) = samples.seeded(exact.inputs, 50)
    assert_equal(loose.predict(x), exact.predict(x))


@pytest.mark.parametrize("count", [1, 3])
def test_the_number_of_threads(count, monkeypatch):
    sizes, pool = [], tfl2jax.threads._pool
    monkeypatch.setattr(
        "tfl2jax.threads._pool", lambda job, n: sizes.append((job, n)) or pool(job, n)
    )
    tfl2jax.load(DENSE, backends="CpuAcc", options={"number-of-threads": count}).predict([[1, 2]])
    assert {n for job, n in sizes if job == "predict"} == {count}


@pytest.mark.parametrize(
    "dropped", [{"xla_cpu_no_such_flag": 1}, {"xla_cpu_scheduler_type": "NO_SUCH_SCHEDULER"}]
)
def test_a_flag_that_xla_no_longer_knows_is_left_out(dropped, monkeypatch):
    options = {"xla_cpu_prefer_vector_width": 256, **dropped}
    monkeypatch.setattr(Backend, "compiler_options", lambda *_, **__: options)
    model = tfl2jax.load(DENSE)
    assert model([[0, 2]]).item() == model.predict([[0, 2]]).item() == 2


def test_debug_data_prints_each_result(capsys):
    tfl2jax.load(DENSE, options="debug-data=1")([[0, 42]])
    jax.effects_barrier()
    assert "output 'y')\n[[42.]]" in capsys.readouterr().out


def test_serialize_to_dot(tmp_path):
    tfl2jax.load(QUANTIZED, options={"serialize-to-dot": tmp_path / "graph.dot"})
    assert (
        r'n1 [label="CONV_2D\nint8[1, 3, 3, 4]", shape=box];'
        in (tmp_path / "graph.dot").read_text()
    )


def test_checks_of_the_stored_shapes():
    def load(shape, options):
        net = dense_net(np.eye(2), [0, 0])
        net.tensors[-1] = dataclasses.replace(net.tensors[-1], shape=shape)
        return tfl2jax.load(file_of(net), options=options)

    for shape, options in [
        ((5,), ""),
        ((1, 2), "infer-output-shape=0"),
        ((2, 1, 1), "allow-expanded-dims=1"),
    ]:
        assert load(shape, options)([[3, 4]]).tolist() == [[3, 4]]
    for shape, options in [((2,), "infer-output-shape=0"), ((1, 3), "allow-expanded-dims=1")]:
        with pytest.raises(tfl2jax.FormatError, match=r"'y', but the graph computes \[1, 2\]"):
            load(shape, options)


def test_logging_and_the_compilation_cache(tmp_path):
    code = """
        import sys, jax, tfl2jax
        from tfl2jax.testing import samples
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        model = tfl2jax.load(sys.argv[1], backends="EthosNPU,CpuAcc", options=sys.argv[2])
        model(samples.seeded(model.inputs, 1)[0][0])
    """
    cache = f"cached-network-filepath={tmp_path}"
    first = output_of(
        start_python(code, DIGITS, f"{cache},save-cached-network=1,logging-severity=info")
    )
    second = output_of(start_python(code, DIGITS, cache))
    assert "Skipping the backend 'EthosNPU'" in first
    assert "Skipping" not in second
    assert "cache_hits" not in first
    assert "cache_hits" in second
