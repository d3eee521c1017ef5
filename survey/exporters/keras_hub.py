"""KerasHub's architectures, most with two layers. Its presets are not needed, so no account is either."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras_hub import models

from survey.arrays import Tensors
from survey.exporters.common import (
    Export,
    from_function,
    from_keras,
    ids,
    main,
    mask,
    noise,
    pixels,
    requests,
    sentence_requests,
)

BODY = {"num_layers": 2, "hidden_dim": 256, "intermediate_dim": 1024}
WORDS = BODY | {"vocabulary_size": 1000}
HEADS = WORDS | {"num_heads": 4}
GROUPED = WORDS | {"num_query_heads": 4, "num_key_value_heads": 2}
BACKBONES = {
    "Albert": HEADS | {"embedding_dim": 64},
    "Bart": HEADS,
    "Bloom": HEADS,
    "DebertaV3": HEADS,
    "Electra": BODY | {"vocab_size": 1000, "num_heads": 4, "embedding_dim": 64},
    "FNet": WORDS,
    "Falcon": WORDS | {"num_attention_heads": 4},
    "GPTNeoX": HEADS,
    "Gemma": GROUPED | {"head_dim": 64},
    "Llama": GROUPED,
    "Mistral": GROUPED | {"sliding_window": 32},
    "Mixtral": GROUPED | {"num_experts": 4},
    "OPT": HEADS,
    "Phi3": GROUPED,
    "Qwen": GROUPED,
    "Roberta": HEADS,
    "T5": HEADS,
    "Whisper": HEADS,
}


def text_request(model: Any, rows: int, length: int) -> Tensors:
    makers = {
        "token_ids": lambda: ids(rows, length),
        "padding_mask": lambda: mask(rows, length),
        "segment_ids": lambda: 1 - mask(rows, length),
        "features": lambda: noise(rows, 4 * length, 80),
    }
    return {
        name: make().astype(x.dtype)
        for name, x in model.input.items()
        for ending, make in makers.items()
        if name.endswith(ending)
    }


def text_export(model: Any) -> Export:
    return from_keras(model, requests(partial(text_request, model), (1, 16), (4, 50), (2, 128)))


def backbone(name: str) -> Export:
    return text_export(getattr(models, f"{name}Backbone")(**BACKBONES[name]))


def llama_int8() -> Export:
    model = models.LlamaBackbone(**GROUPED)
    model.quantize("int8")
    return text_export(model)


def image_export(model: Any, side: int) -> Export:
    return from_keras(model, requests(lambda rows: {"image": pixels(rows, side, side, 3)}, (1,), (2,), (5,)))


def vit() -> Export:
    return image_export(models.ViTBackbone((128, 128, 3), 16, 2, 4, 256, 1024), 128)


def segformer() -> Export:
    encoder = models.MiTBackbone(
        layerwise_depths=[1] * 4,
        num_layers=4,
        layerwise_num_heads=[1, 2, 5, 8],
        layerwise_sr_ratios=[8, 4, 2, 1],
        max_drop_path_rate=0.1,
        layerwise_patch_sizes=[7, 3, 3, 3],
        layerwise_strides=[4, 2, 2, 2],
        image_shape=(128, 128, 3),
        hidden_dims=[32, 64, 160, 256],
    )
    return image_export(models.SegFormerBackbone(encoder, projection_filters=64), 128)


def deeplab_v3() -> Export:
    encoder = models.ResNetBackbone(
        [64], [7], [64, 64, 128], [1, 1, 1], [1, 2, 2], "basic_block", image_shape=(128, 128, 3)
    )
    body = models.DeepLabV3Backbone(
        encoder,
        spatial_pyramid_pooling_key="P4",
        low_level_feature_key="P2",
        upsampling_size=4,
        dilation_rates=[2, 4, 6],
        image_shape=(128, 128, 3),
    )
    return image_export(models.DeepLabV3ImageSegmenter(body, num_classes=5), 128)


def sentence_export(task: Any) -> Export:
    def serve(text: Any) -> Any:
        return task(keras.utils.unpack_x_y_sample_weight(task.preprocessor(text))[0])

    task.preprocessor(["A layer can be exported only once a call has built it."])
    return from_keras(task, sentence_requests(), serve)


def bert_classifier() -> Export:
    words = Path(hf_hub_download("google-bert/bert-base-uncased", "vocab.txt")).read_text().split("\n")[:-1]
    preprocessor = models.BertTextClassifierPreprocessor(
        models.BertTokenizer(vocabulary=words, lowercase=True), sequence_length=64
    )
    body = models.BertBackbone(**HEADS | {"vocabulary_size": len(words)})
    return sentence_export(models.BertTextClassifier(body, num_classes=4, preprocessor=preprocessor))


def gpt2_with_tokenizer() -> Export:
    words, merges = (Path(hf_hub_download("openai-community/gpt2", x)) for x in ("vocab.json", "merges.txt"))
    tokenizer = models.GPT2Tokenizer(json.loads(words.read_text()), merges.read_text().splitlines()[1:])
    body = models.GPT2Backbone(**HEADS | {"vocabulary_size": tokenizer.vocabulary_size()})
    body.preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=64)
    return sentence_export(body)


def generation(task: Any, sampler: str, weights: str = "random") -> Export:
    """Continues each prompt to the width of its request."""

    def prompts(rows: int, length: int, width: int) -> Tensors:
        is_given = np.tile(np.arange(width) < length, (rows, 1))
        return {"token_ids": ids(rows, width) * is_given, "padding_mask": is_given}

    def serve(**inputs: Any) -> Any:
        return task.generate_step(inputs, stop_token_ids=[2])["token_ids"]

    if weights == "random":  # with the initial ones, every token is about as likely as any other
        for weight in task.weights:
            weight.assign_add(0.08 * noise(*weight.shape))
    task.compile(sampler=sampler)
    calls = requests(prompts, (1, 6, 24), (2, 10, 40), (1, 30, 64))
    return from_function(serve, task.variables, calls, weights)


def gpt2_contrastive() -> Export:
    return generation(models.GPT2CausalLM(models.GPT2Backbone(**HEADS), None), "contrastive")


def llama_beam() -> Export:
    return generation(models.LlamaCausalLM(models.LlamaBackbone(**GROUPED), None), "beam")


def smollm_greedy() -> Export:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    task = models.CausalLM.from_preset(f"hf://{name}", preprocessor=None, dtype="float32")
    return generation(task, "greedy", name)


if __name__ == "__main__":
    others = (
        llama_int8, vit, segformer, deeplab_v3, bert_classifier, gpt2_with_tokenizer, gpt2_contrastive,
        llama_beam, smollm_greedy,
    )  # fmt: skip
    main({name.lower(): partial(backbone, name) for name in BACKBONES} | {f.__name__: f for f in others})
