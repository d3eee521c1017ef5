"""Models of TF-GNN, TF Lattice, TF-Agents, the Model Optimization toolkit, Sonnet and KerasCV."""

from functools import partial
from typing import Any

import keras_cv
import numpy as np
import sonnet as snt
import tensorflow as tf
import tensorflow_gnn as tfgnn
import tensorflow_lattice as tfl
import tensorflow_model_optimization as tfmot
from tensorflow_gnn.models import gat_v2, graph_sage, mt_albis
from tf_agents import agents, networks, specs, trajectories
from tf_agents.bandits.agents import lin_ucb_agent
from tf_agents.policies import actor_policy, greedy_policy

from survey.arrays import Tensors
from survey.exporters.common import (
    Export,
    calibrate,
    from_function,
    from_unbuilt,
    main,
    noise,
    perturb,
    pixels,
    requests,
    rng,
)

SIZES = {"units": 64, "receiver_tag": tfgnn.SOURCE}
GRAPH_UPDATES = {
    "albis": partial(
        mt_albis.MtAlbisGraphUpdate, message_dim=64, simple_conv_reduce_type="mean|max", **SIZES
    ),
    "attention": partial(gat_v2.GATv2MPNNGraphUpdate, message_dim=64, num_heads=4, **SIZES),
    "sage": partial(graph_sage.GraphSAGEGraphUpdate, node_set_names={"paper"}, hidden_units=64, **SIZES),
}
CHOICE = specs.BoundedTensorSpec((), tf.int32, 0, 5)


def citations(papers: int) -> Any:
    links = [("paper", tf.constant(rng.integers(papers, size=4 * papers))) for _ in range(2)]
    nodes = tfgnn.NodeSet.from_fields(sizes=[papers], features={tfgnn.HIDDEN_STATE: noise(papers, 64)})
    edges = tfgnn.EdgeSet.from_fields(sizes=[4 * papers], adjacency=tfgnn.Adjacency.from_indices(*links))
    return tfgnn.GraphTensor.from_pieces(node_sets={"paper": nodes}, edge_sets={"cites": edges})


def graphs(count: int, papers: int) -> Tensors:
    examples = [tfgnn.write_example(citations(papers + extra)) for extra in range(count)]
    for example in examples:
        # It comes last, since NumPy's files drop zero bytes from the end of a string.
        example.features.feature["zone"].bytes_list.value.append(b"test")
    return {"examples": np.array([x.SerializeToString(deterministic=True) for x in examples], object)}


def graph_network(update: Any) -> Export:
    """Classifies the first paper of each graph of citations, which arrives as an Example."""
    spec = citations(2).spec.relax(num_nodes=True, num_edges=True)
    readout = tfgnn.keras.layers.ReadoutFirstNode(node_set_name="paper")
    layers = [update(), update(), readout, tf.keras.layers.Dense(10)]

    def serve(examples: Any) -> Any:
        x = tfgnn.parse_example(spec, examples).merge_batch_to_components()
        for layer in layers:
            x = layer(x)
        return x

    calls = requests(graphs, (1, 20), (4, 100), (1, 2000))
    serve(tf.constant(calls[0]["examples"]))
    perturb(weights := [weight for layer in layers for weight in layer.weights])
    # The layers' own traces would name a type that only TF-GNN can load.
    return from_function(serve, weights, calls)


def lattice(is_ensemble: bool) -> Export:
    features = [
        tfl.configs.FeatureConfig(
            f"x{i}",
            monotonicity=i % 2,
            lattice_size=2 if is_ensemble else 2 + i % 2,
            pwl_calibration_input_keypoints=np.linspace(-2, 2, 10).tolist(),
        )
        for i in range(8)
    ]
    common = {"feature_configs": features, "output_initialization": [-1.0, 1.0]}
    if is_ensemble:
        config = tfl.configs.CalibratedLatticeEnsembleConfig(
            lattices="rtl_layer", num_lattices=20, lattice_rank=4, interpolation="simplex", **common
        )
        model = tfl.premade.CalibratedLatticeEnsemble(config)
    else:
        model = tfl.premade.CalibratedLattice(tfl.configs.CalibratedLatticeConfig(**common))
    calls = requests(lambda rows: {"x": noise(rows, 8)}, (1,), (32,), (500,))
    return from_unbuilt(lambda x: model(tf.split(x, 8, axis=1)), model, calls)


def rainbow(steps: Any) -> Any:
    convolutions = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    network = networks.categorical_q_network.CategoricalQNetwork(
        steps.observation, CHOICE, conv_layer_params=convolutions, fc_layer_params=[512]
    )
    return agents.CategoricalDqnAgent(steps, CHOICE, network, None).policy


def bandit(steps: Any) -> Any:
    agent = lin_ucb_agent.LinearUCBAgent(steps, CHOICE, emit_policy_info=("predicted_rewards_optimistic",))
    for variable in agent.data_vector:
        variable.assign(noise(*variable.shape))
    return agent.policy


def recurrent_actor(steps: Any) -> Any:
    torques = specs.BoundedTensorSpec((6,), tf.float32, -1, 1)
    network = networks.actor_distribution_rnn_network.ActorDistributionRnnNetwork(
        steps.observation, torques, lstm_size=(128,)
    )
    return greedy_policy.GreedyPolicy(actor_policy.ActorPolicy(steps, torques, network))


def acting(make_policy: Any, *shape: int) -> Export:
    """Exports one step of a policy, for observations of a shape."""
    policy = make_policy(trajectories.time_step_spec(tf.TensorSpec(shape)))

    def serve(observation: Any) -> Any:
        rows = tf.shape(observation)[0]
        step = trajectories.transition(observation, tf.zeros([rows]), outer_dims=[rows])
        return policy.action(step, policy.get_initial_state(rows))

    calls = requests(lambda rows: {"observation": noise(rows, *shape)}, (4,), (1,), (64,))
    return from_function(serve, policy, calls)


def wrapped_mobilenet(wrap: Any, *options: Any) -> Export:
    """Exports a model with the wrappers that trained it, which compute its weights at every call."""
    plain = tf.keras.applications.MobileNetV2((96, 96, 3), 0.35, weights=None, classifier_activation=None)
    perturb(plain.trainable_weights)
    calibrate(plain, pixels(8, 96, 96, 3))
    model = wrap(plain, *options)
    calls = requests(lambda rows: {"image": pixels(rows, 96, 96, 3)}, (1,), (3,), (8,))
    return from_function(lambda image: model(image), model, calls)


def vector_quantizer() -> Export:
    """The VQ-VAE of van den Oord et al. (2017)."""
    held, widen = tf.Module(), partial(snt.Conv2DTranspose, kernel_shape=4, stride=2)
    held.encode = snt.Sequential([snt.Conv2D(64, 4, 2), tf.nn.relu, snt.Conv2D(64, 4, 2), snt.GroupNorm(8)])
    held.quantize = snt.nets.VectorQuantizer(64, 512, 0.25)
    held.decode = snt.Sequential([widen(64), tf.nn.relu, widen(3)])

    def serve(image: Any) -> Any:
        codes = held.quantize(held.encode(image), is_training=False)
        return held.decode(codes["quantize"]), codes["perplexity"]

    calls = requests(lambda rows: {"image": pixels(rows, 32, 32, 3)}, (1,), (4,), (32,))
    return from_unbuilt(serve, held, calls)


def yolo() -> Export:
    # A preset would be downloaded from Kaggle.
    backbone = keras_cv.models.YOLOV8Backbone([32, 64, 128, 256], [1, 2, 2, 1], include_rescaling=True)
    model = keras_cv.models.YOLOV8Detector(backbone, 20, "xywh", fpn_depth=1)
    model.prediction_decoder = keras_cv.layers.NonMaxSuppression(
        "xywh", from_logits=False, confidence_threshold=0.1, max_detections=10
    )
    perturb(model.trainable_weights)
    calls = requests(lambda rows: {"image": 255 * pixels(rows, 320, 320, 3)}, (1,), (2,), (3,))
    # On images unlike the sample, many scores would saturate, which leaves the order of their boxes open.
    calibrate(model, np.concatenate([call["image"] for call in calls]))
    return from_function(lambda image: model.decode_predictions(model(image), image), model, calls)


CLUSTERING = tfmot.clustering.keras
MODELS = {
    "agent_bandit": partial(acting, bandit, 17),
    "agent_rainbow": partial(acting, rainbow, 84, 84, 4),
    "agent_recurrent_actor": partial(acting, recurrent_actor, 17),
    "clustered_mobilenet": partial(
        wrapped_mobilenet, CLUSTERING.cluster_weights, 16, CLUSTERING.CentroidInitialization.LINEAR
    ),
    **{f"gnn_{name}": partial(graph_network, update) for name, update in GRAPH_UPDATES.items()},
    "lattice": partial(lattice, is_ensemble=False),
    "lattice_ensemble": partial(lattice, is_ensemble=True),
    "pruned_mobilenet": partial(wrapped_mobilenet, tfmot.sparsity.keras.prune_low_magnitude),
    "sonnet_vq_vae": vector_quantizer,
    "yolo_v8": yolo,
}

if __name__ == "__main__":
    main(MODELS)
