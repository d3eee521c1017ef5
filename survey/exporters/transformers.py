"""Architectures of the transformers library, with weights from Hugging Face or with two random layers."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import safetensors.numpy
import tensorflow as tf
import transformers as hf
from huggingface_hub import hf_hub_download
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

from survey.arrays import Tensors
from survey.exporters.common import (
    SENTENCES,
    Export,
    from_function,
    ids,
    main,
    mask,
    noise,
    perturb,
    requests,
    sentence_requests,
)

GPT2 = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1000}
RANDOM_ENCODERS = {
    "convbert": SMALL | {"intermediate_size": 1024, "embedding_size": 256},
    "deberta-v2": SMALL | {"intermediate_size": 1024, "relative_attention": True, "position_buckets": 32},
    "mobilebert": {"num_hidden_layers": 2, "vocab_size": 1000},
    "mpnet": SMALL | {"intermediate_size": 1024},
    "xlnet": {"n_layer": 2, "d_model": 256, "n_head": 4, "d_inner": 1024, "vocab_size": 1000},
}


def download(kind: Any, repository: str) -> Any:
    """The hub has the weights in PyTorch's layout."""
    model = kind.from_config(hf.AutoConfig.from_pretrained(repository))
    model.build_in_name_scope()
    state = safetensors.numpy.load_file(hf_hub_download(repository, "model.safetensors"))
    rename = getattr(model, "tf_to_pt_weight_rename", None)
    return load_pytorch_state_dict_in_tf2_model(
        model, state, allow_missing_keys=True, tf_to_pt_weight_rename=rename
    )


def randomize(kind: Any, name: str, **config: Any) -> Any:
    model = kind.from_config(hf.AutoConfig.for_model(name, **config))
    model.build_in_name_scope()
    perturb(model.trainable_weights)
    return model


def prompts(repository: str, prefix: str = "", padding_side: str = "right") -> list[Tensors]:
    tokenizer = hf.AutoTokenizer.from_pretrained(repository, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(lines: tuple[str, ...]) -> Tensors:
        tokens = tokenizer([prefix + line for line in lines], padding=True, return_tensors="np")
        return {name: tokens[name].astype(np.int32) for name in ("input_ids", "attention_mask")}

    pair = encode(SENTENCES[:2])
    singly = [{name: x[row : row + 1] for name, x in pair.items()} for row in (0, 1)]
    return [*singly, encode(SENTENCES[6:]), encode(SENTENCES[1:4])]


def pretrained(
    kind: Any, repository: str, serve: Callable[..., Any], calls: list[Tensors] | None = None
) -> Export:
    model = download(kind, repository)
    return from_function(partial(serve, model), list(model.weights), calls or prompts(repository), repository)


def first_output(model: Any, **inputs: Any) -> Any:
    return model(**inputs)[0]


def next_logits(model: Any, **inputs: Any) -> Any:
    return model(**inputs, use_cache=False).logits[:, -1]


def generate(model: Any, **inputs: Any) -> Any:
    return model.generate(**inputs, max_new_tokens=16)


def embed(model: Any, **inputs: Any) -> Any:
    present = tf.cast(inputs["attention_mask"], tf.float32)[:, :, None]
    return tf.math.l2_normalize(tf.reduce_sum(model(**inputs)[0] * present, 1) / tf.reduce_sum(present, 1), 1)


def images() -> list[Tensors]:
    return requests(lambda rows: {"pixel_values": noise(rows, 3, 224, 224)}, (1,), (2,), (3,))


def speech() -> list[Tensors]:
    return requests(lambda rows: {"input_features": noise(rows, 80, 3000) * 0.3}, (1,), (2,))


def with_decoder_ids(calls: list[Tensors]) -> list[Tensors]:
    rows = (len(next(iter(call.values()))) for call in calls)
    return [call | {"decoder_input_ids": ids(n, 2 + n)} for call, n in zip(calls, rows)]


def bert_tokenizer() -> Export:
    model, tokenizer = (
        download(hf.TFAutoModelForSequenceClassification, SST2),
        hf.TFBertTokenizer.from_pretrained(SST2),
    )

    def classify(text: Any) -> Any:
        tokens = tokenizer(text)
        return tf.nn.softmax(model(tokens["input_ids"], tokens["attention_mask"]).logits)

    return from_function(classify, [*model.weights, tokenizer.tf_tokenizer], sentence_requests(), SST2)


def gpt2_generate(beams: int) -> Export:
    calls = prompts(GPT2, padding_side="left")
    if beams > 1:  # transformers can export beam search only for one shape
        calls = calls[:2]
    serve = partial(generate, num_beams=beams, pad_token_id=50256)
    return pretrained(hf.TFAutoModelForCausalLM, GPT2, serve, calls)


def whisper_generate() -> Export:
    calls = speech()[:2]  # transformers can export this only for one shape
    calls[1]["input_features"] *= 3.5  # all faint noise is transcribed alike
    return pretrained(hf.TFAutoModelForSpeechSeq2Seq, WHISPER, generate, calls)


def untrained(model: Any, calls: list[Tensors]) -> Export:
    return from_function(partial(first_output, model), list(model.weights), calls)


def random_encoder(name: str) -> Export:
    def make(*size: int) -> Tensors:
        return {"input_ids": ids(*size), "attention_mask": mask(*size)}

    model = randomize(hf.TFAutoModel, name, **RANDOM_ENCODERS[name])
    return untrained(model, requests(make, (1, 16), (4, 50), (2, 128)))


def wav2vec2() -> Export:
    model = hf.TFWav2Vec2ForCTC(hf.Wav2Vec2Config(num_hidden_layers=2))
    model(noise(1, 16000))
    perturb(model.trainable_weights)
    return untrained(
        model, requests(lambda *size: {"input_values": noise(*size)}, (1, 8000), (1, 16000), (2, 5001))
    )


def swin() -> Export:
    return untrained(
        randomize(hf.TFAutoModel, "swin", depths=[2, 2], num_heads=[3, 6], embed_dim=48), images()
    )


MODELS: dict[str, Callable[[], Export]] = {
    "bert_ner": lambda: pretrained(hf.TFAutoModelForTokenClassification, "dslim/bert-base-NER", first_output),
    "bert_tokenizer": bert_tokenizer,
    "distilbert": lambda: pretrained(hf.TFAutoModelForSequenceClassification, SST2, first_output),
    "distilgpt2": lambda: pretrained(hf.TFAutoModelForCausalLM, GPT2, next_logits),
    "gpt2_beam": lambda: gpt2_generate(3),
    "gpt2_greedy": lambda: gpt2_generate(1),
    "minilm": lambda: pretrained(hf.TFAutoModel, "sentence-transformers/all-MiniLM-L6-v2", embed),
    "resnet": lambda: pretrained(
        hf.TFAutoModelForImageClassification, "microsoft/resnet-50", first_output, images()
    ),
    "roberta": lambda: pretrained(hf.TFAutoModel, "FacebookAI/roberta-base", first_output),
    "swin": swin,
    "t5": lambda: pretrained(hf.TFAutoModelForSeq2SeqLM, T5, next_logits, with_decoder_ids(prompts(T5))),
    "t5_generate": lambda: pretrained(
        hf.TFAutoModelForSeq2SeqLM, T5, generate, prompts(T5, "translate English to German: ")
    ),
    "vit": lambda: pretrained(
        hf.TFAutoModelForImageClassification, "google/vit-base-patch16-224", first_output, images()
    ),
    "wav2vec2": wav2vec2,
    "whisper": lambda: pretrained(
        hf.TFAutoModelForSpeechSeq2Seq, WHISPER, next_logits, with_decoder_ids(speech())
    ),
    "whisper_generate": whisper_generate,
} | {name.replace("-", "_"): partial(random_encoder, name) for name in RANDOM_ENCODERS}

if __name__ == "__main__":
    main(MODELS)
