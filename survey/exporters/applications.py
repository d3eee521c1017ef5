"""The smallest member of each family in `keras.applications`, at full depth and without its classifier."""

from functools import partial

import keras

from survey.exporters.common import Export, from_keras, main, pixels, requests

# The largest value of a pixel that each takes.
RANGES = {
    "ConvNeXtTiny": 255,
    "DenseNet121": 1,
    "EfficientNetB0": 255,
    "EfficientNetV2B0": 255,
    "InceptionResNetV2": 1,
    "InceptionV3": 1,
    "MobileNet": 1,
    "MobileNetV2": 1,
    "MobileNetV3Small": 255,
    "NASNetMobile": 1,
    "ResNet50": 1,
    "ResNet50V2": 1,
    "VGG16": 255,
    "Xception": 1,
}


def application(name: str) -> Export:
    build = getattr(keras.applications, name)
    side, sizes = None, [(1, 128, 128), (1, 224, 224), (3, 97, 131)]
    if name == "NASNetMobile":  # its layers depend on the size of the image
        side, sizes = 128, [(rows, 128, 128) for rows in (1, 2, 3)]
    model = build(include_top=False, weights=None, input_shape=(side, side, 3), pooling="avg")
    return from_keras(model, requests(lambda *size: {"image": pixels(*size, 3) * RANGES[name]}, *sizes))


if __name__ == "__main__":
    main({name: partial(application, name) for name in RANGES})
