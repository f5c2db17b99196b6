"""Trains digits_int8.tflite. Needs `pip install tensorflow scikit-learn`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository): 8 x 8 pixels, scaled here to lie between 0 and 1.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

keras.utils.set_random_seed(0)
digits = load_digits()
images = (digits.images[..., None] / 16).astype(np.float32)
train, test, train_labels, test_labels = train_test_split(images, digits.target, random_state=0)

network = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
        keras.layers.DepthwiseConv2D(3, padding="same", activation="relu"),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Reshape((288,)),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
network.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
network.fit(train, train_labels, epochs=40, verbose=0)
print("Accuracy on held-out digits:", network.evaluate(test, test_labels, verbose=0)[1])

one_image = keras.Input(batch_shape=(1, 8, 8, 1), name="image")
converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(one_image, network(one_image)))
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([image[None]] for image in train)
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
converter.inference_input_type = converter.inference_output_type = tf.int8
Path(__file__).with_name("digits_int8.tflite").write_bytes(converter.convert())
