"""Models of the TensorFlow Model Garden. Those for images are exported by its own serving modules."""

from functools import partial
from typing import Any

import tensorflow as tf
import tensorflow_models as tfm
from official.projects.movinet.modeling import movinet, movinet_model
from official.vision.serving import detection, image_classification, semantic_segmentation

from survey.arrays import Tensors
from survey.exporters.common import (
    Export,
    calibrate,
    from_function,
    from_unbuilt,
    ids,
    main,
    mask,
    perturb,
    pixels,
    requests,
)

SIDE = 256


def photograph(height: int, width: int) -> Any:
    """Blotches of colour, since a resized or compressed noise is plain grey."""
    return tf.cast(255 * tf.image.resize(pixels(1, 12, 12, 3), (height, width))[0], tf.uint8)


def photographs(kind: str, *size: int) -> Tensors:
    image = photograph(*size)
    return {"inputs": (tf.io.encode_jpeg(image) if kind == "image_bytes" else image)[None].numpy()}


def served(module: Any, experiment: str, kind: str, changes: dict[str, Any] | None = None) -> Export:
    config = tfm.core.exp_factory.get_exp_config(experiment)
    config.task.model.override({"input_size": [SIDE, SIDE, 3], **(changes or {})})
    config.task.model.norm_activation.use_sync_bn = False
    root = module(config, batch_size=1, input_image_size=[SIDE, SIDE], input_type=kind)
    signatures = root.get_inference_signatures({kind: "serving_default"})
    perturb(root.model.trainable_weights)
    sample = tf.cast([photograph(SIDE, SIDE) for _ in range(4)], tf.float32) / 58 - 2
    # With an uncalibrated head, RetinaNet gives many boxes the same score, which leaves their order open.
    later = (root.model.decoder, root.model.head) if experiment.startswith("retinanet") else ()
    for part in filter(None, (root.model.backbone, *later)):
        calibrate(part, sample)
        sample = part(sample)
    calls = requests(partial(photographs, kind), (240, 320), (480, 640), (333, 250))
    return Export(partial(tf.saved_model.save, root, signatures=signatures), calls)


def detector(experiment: str, kind: str, suppression: str, **changes: Any) -> Export:
    if "resnet" in experiment:
        changes |= {"num_classes": 11, "backbone": {"resnet": {"model_id": 18}}}
    changes["detection_generator"] = {
        "nms_version": suppression, "pre_nms_score_threshold": 0.0, "max_num_detections": 10,
    }  # fmt: skip
    return served(detection.DetectionModule, experiment, kind, changes)


def video_classifier() -> Export:
    backbone = movinet.Movinet("a0", causal=True, conv_type="2plus1d", se_type="2plus3d")
    model = movinet_model.MovinetClassifier(backbone, 600)
    perturb(model.trainable_weights)
    calibrate(model, pixels(4, 4 * 96, 96, 3).reshape(4, 4, 96, 96, 3))

    def clip(frames: int, side: int) -> Tensors:
        return {"video": pixels(frames, side, side, 3)[None]}

    return from_function(lambda video: model(video), model, requests(clip, (4, 96), (8, 172), (5, 128)))


def bert() -> Export:
    config = tfm.nlp.encoders.EncoderConfig(
        {"type": "bert_v2", "bert_v2": {"vocab_size": 1000, "num_layers": 2}}
    )
    model = tfm.nlp.encoders.build_encoder(config)

    def serve(words: Any, visible: Any) -> Any:
        inputs = {"input_word_ids": words, "input_mask": visible, "input_type_ids": tf.zeros_like(words)}
        return model(inputs)["sequence_output"]

    calls = requests(lambda *size: {"words": ids(*size), "visible": mask(*size)}, (1, 64), (2, 128), (1, 256))
    return from_unbuilt(serve, model, calls)


def translator() -> Export:
    """The Transformer of Vaswani et al. (2017), which decodes with four beams."""
    sizes = {"num_layers": 2, "num_attention_heads": 4, "intermediate_size": 512}
    model = tfm.nlp.models.Seq2SeqTransformer(
        1000, 128, extra_decode_length=5,
        encoder_layer=tfm.nlp.models.TransformerEncoder(**sizes),
        decoder_layer=tfm.nlp.models.TransformerDecoder(**sizes),
    )  # fmt: skip
    model({"inputs": ids(1, 4), "targets": ids(1, 4)})
    perturb(model.trainable_weights)
    calls = requests(lambda *size: {"words": ids(*size)}, (1, 9), (1, 20), (3, 14))
    return from_function(lambda words: model({"inputs": words}), model, calls)


MODELS = {
    "bert": bert,
    "deeplab": partial(
        served, semantic_segmentation.SegmentationModule, "mnv2_deeplabv3_pascal", "image_tensor"
    ),
    "mask_rcnn": partial(
        detector, "maskrcnn_resnetfpn_coco", "image_tensor", "v1", roi_generator={"test_num_proposals": 100}
    ),
    "mobilenet_on_jpeg": partial(
        served, image_classification.ClassificationModule, "mobilenet_imagenet", "image_bytes"
    ),
    "movinet": video_classifier,
    "retinanet": partial(detector, "retinanet_resnetfpn_coco", "image_tensor", "v2"),
    "retinanet_mobile": partial(detector, "retinanet_mobile_coco", "image_bytes", "batched"),
    "translator": translator,
}

if __name__ == "__main__":
    main(MODELS)
