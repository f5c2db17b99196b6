"""Detection and audio ops."""

import numpy as np

from generators.drawing import ORACLES, Case, Operand, constant, generates

FLOAT = Operand("float32")


@generates("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", "float32")
def suppression(d):
    count, is_soft = d.integer(1, 30), d.op.endswith("5")
    limits = [d.between(0.1, 0.9), d.choice(0, 1.0), *[d.choice(0, 0.5)] * is_soft]
    operands = [d.tensor((count, 4)), d.tensor([count]), constant(d.integer(1, 12))]
    outputs = [Operand("int32"), *[FLOAT] * is_soft, Operand("int32")]
    return Case([*operands, *(constant(limit, "float32") for limit in limits)], outputs)


@generates("CUSTOM:TFLite_Detection_PostProcess", "float32 quint8")
def detection(d):
    classes, is_regular = d.integer(2, 9), d.flag()
    # The fast mode leaves unused rows as it finds them.
    each = 1 if is_regular else d.integer(1, classes)
    anchors = d.filled(Operand("uint8", (1 / 256, 0)), (60, 4))
    if d.kind == "float32":
        anchors = Operand("float32", None, anchors.value / np.float32(256))
    scores = d.tensor((1, 60, classes + d.flag()), span=2)
    if d.flag():
        scores = scores.having(scores.value // 64 * 64 if scores.q else scores.value.round())
    return Case(
        [d.tensor((1, 60, d.choice(4, 6)), span=4), scores, anchors.constant()],
        [FLOAT] * 4,
        y_scale=10.0,
        x_scale=10.0,
        h_scale=5.0,
        w_scale=5.0,
        max_detections=d.integer(1, 100 if is_regular else 6),
        max_classes_per_detection=each,
        detections_per_class=d.integer(1, 8),
        use_regular_nms=is_regular,
        num_classes=classes,
        nms_score_threshold=0.25 if is_regular else -100.0,
        nms_iou_threshold=d.between(0.4, 0.8),
    )


@generates("CUSTOM:AudioSpectrogram", "float32")
def spectrogram(d):
    audio = d.tensor((d.integer(70, 200), d.integer(1, 2)))
    return Case(
        [audio],
        FLOAT,
        window_size=d.integer(2, 70),
        stride=d.integer(1, 40),
        magnitude_squared=d.flag(),
    )


@generates("CUSTOM:Mfcc", "float32")
def cepstrum(d):
    power = d.tensor((d.integer(1, 2), 3, d.choice(257, 513)))
    return Case(
        [power.having(power.value**2), constant([d.choice(16000, 22050)])],
        FLOAT,
        upper_frequency_limit=d.integer(3000, 7600),
        lower_frequency_limit=d.integer(0, 200),
        filterbank_channel_count=d.integer(13, 40),
        dct_coefficient_count=d.integer(1, 13),
    )


ORACLES["CUSTOM:aeq.hadamard_rotation"] = "optimized"


@generates("CUSTOM:aeq.hadamard_rotation", "float32")
def hadamard(d):
    size = 2 ** d.integer(0, 11)
    x = d.tensor((*d.shape(most=2, largest=3), size * d.integer(1, 3)))
    options = {"hadamard_size": size, "random_binary_vector": [1] * size}
    return Case([x], Operand("float32", fields={"shape": x.shape}), **options)


@generates("CUSTOM:NumericVerify", "qint8 quint8 qint16")
def numeric_verify(d):
    return Case(
        [d.tensor([20]), d.tensor([20], "float32")], FLOAT, tolerance=0.5, log_if_failed=False
    )


@generates("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", "float32")
def suppression_of_ties(d):
    """Few scores, as a quantized detector has, on boxes of which some are flat."""
    count, is_soft = d.choice(2, 7, 8, 33, 200), d.op.endswith("5")
    boxes, scores = d.tensor((count, 4)), d.tensor([count])
    boxes.value[:, 2:] = boxes.value[:, :2] + d.random.uniform(0.5, 2, (count, 2))
    boxes.value[0, 2] = d.choice(boxes.value[0, 0], boxes.value[0, 2], boxes.value[0, 2])
    limits = [d.choice(0.3, 0.3, 1), d.choice(0, -10), *[d.choice(0, 0.5)] * is_soft]
    operands = [boxes, scores.having(scores.value.round()), constant(d.integer(1, 40))]
    outputs = [Operand("int32"), *[FLOAT] * is_soft, Operand("int32")]
    return Case([*operands, *(constant(limit, "float32") for limit in limits)], outputs)
