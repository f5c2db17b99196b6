"""TFLite Micro's audio front end, from samples to a label."""

import wave

import jax
import numpy as np
import pytest
from checking import CORPUS, assert_equal, needs_shared
from generators import Draw, seeds, signals

import tfl2jax

PREPROCESSOR = CORPUS / "models" / "micro_speech_audio_preprocessor_int8.tflite"


@pytest.fixture(autouse=True)
def _micro():
    pytest.importorskip("tflite_micro")


@pytest.mark.parametrize("name", ["Framer", "Stacker"])
def test_results_are_valid_when_micro_says_so_and_else_zeros(name, oracle):
    for seed in seeds(name, weight=2):
        d = Draw(seed, op := f"CUSTOM:Signal{name}", "int16")
        if name == "Framer":
            case = signals.framer(d, prefill=False)
        else:
            case = signals.stacker(d, right=d.integer(1, 3), step=d.integer(1, 3))
        model, steps = tfl2jax.load(case.file(op)), np.concatenate(case.calls)
        (frames, are_valid), _ = model.scan(model.init_state(), steps)
        expected = oracle.run(case.file(op), case.calls, runtime="micro", keep_state=True)
        assert are_valid.tolist() == [flag.item() for _, flag in expected]
        for ours, (theirs, is_valid) in zip(np.asarray(frames), expected, strict=True):
            assert (ours == theirs).all() if is_valid else not ours.all()


def test_the_interpreter_resets_what_an_op_keeps():
    case = signals.delay(Draw(0, "", "int16"))
    interpreter = tfl2jax.Interpreter(model_content=case.file("CUSTOM:SignalDelay"))
    interpreter.set_tensor(0, case.inputs[0])
    results = []
    for _ in range(2):
        interpreter.reset_all_variables()
        interpreter.invoke()
        results.append(interpreter.get_tensor(1))
    assert_equal(*results)


def frames_of(word):
    with wave.open(str(CORPUS / "inputs" / f"micro_speech_{word}.wav")) as clip:
        samples = np.frombuffer(clip.readframes(16000), np.int16)
    return np.lib.stride_tricks.sliding_window_view(samples, 480)[::320, None]


@needs_shared
def test_a_wake_word_model_runs_from_samples_to_label(oracle):
    front = tfl2jax.load(PREPROCESSOR, arithmetic="micro")
    back = tfl2jax.load(CORPUS / "models" / "micro_speech_int8.tflite", arithmetic="micro")
    clips = np.stack(list(map(frames_of, ["silence", "noise", "yes", "no"])))
    features = np.stack([front.scan(front.init_state(), frames)[0] for frames in clips])
    for ours, frames in zip(features, clips, strict=True):
        theirs = oracle.run(
            PREPROCESSOR.read_bytes(), frames[:, None], runtime="micro", keep_state=True
        )
        assert_equal(ours, np.concatenate(theirs))
    assert_equal(jax.jit(jax.vmap(front.scan, (None, 0)))(front.init_state(), clips)[0], features)
    assert back.predict(features.reshape(4, -1)).argmax(axis=1).tolist() == [0, 0, 2, 3]
