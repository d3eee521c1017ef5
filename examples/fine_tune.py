"""Fine-tunes a pretrained ResNet on handwritten digits, on replicas, and then exports and serves it.

    pip install '.[examples]'
    python examples/fine_tune.py [--replicas 2] [--epochs 4]

It reaches an accuracy of over 97% on digits that it has not seen. The weights are timm's resnet18.a1_in1k,
from the Hugging Face Hub. The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits"
(UCI Machine Learning Repository), in the copy that scikit-learn ships.
"""

import argparse
import os
import tempfile

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import model_server
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fnmesh
from fnmesh.tensorflow import export_saved_model

BATCH = 64
# The images are too small for the last two of the network's four stages.
STAGES = 2


def pretrained_features(x, weights):
    """The start of ResNet18, in ordinary Keras, with each layer's weights from timm's file."""

    def convolve(x, conv_name, norm_name, stride=1):
        kernel = weights[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        conv = layers.Conv2D(kernel.shape[3], kernel.shape[0], stride, use_bias=False)
        norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        x = norm(conv(layers.ZeroPadding2D(kernel.shape[0] // 2)(x)))
        conv.set_weights([kernel])
        parts = "weight", "bias", "running_mean", "running_var"
        norm.set_weights([weights[f"{norm_name}.{part}"] for part in parts])
        return x

    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D()(layers.ReLU()(convolve(x, "conv1", "bn1", 2))))
    for block in (f"layer{stage + 1}.{index}" for stage in range(STAGES) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        skip = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        x = layers.ReLU()(convolve(x, f"{block}.conv2", f"{block}.bn2") + skip)
    return x


def classifier():
    images = keras.Input((8, 8, 1))
    x = layers.UpSampling2D(4)(layers.Rescaling(1 / 8, -1)(images))
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    features = layers.Flatten()(pretrained_features(layers.Concatenate()([x, x, x]), weights))
    model = keras.Model(images, layers.Dense(10, "softmax", kernel_initializer="zeros")(features))
    model.compile(keras.optimizers.Adam(5e-4), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, test_size=0.2, random_state=0)

    with tempfile.TemporaryDirectory() as folder:
        with fnmesh.local(workers=options.replicas) as mesh:
            with mesh.scope("digits", replicas=options.replicas) as scope:
                model = classifier()
                scope.track(model=model)
            model.fit(train_x, train_y, BATCH, options.epochs, verbose=2)
            print(f"Accuracy on new digits: {model.evaluate(test_x, test_y, BATCH, verbose=0)[1]:.1%}")
            export_saved_model(mesh, model, f"{folder}/1")
        answers = model_server.predict(folder, test_x).argmax(1)
    print(f"Accuracy of the served model: {np.mean(answers == test_y):.1%}")


if __name__ == "__main__":
    main()
