"""The only module that touches private members of Keras."""

from typing import Any

import keras

from fnmesh.tensorflow.private_api import versions

TESTED_VERSION = "3.16"

with versions.importing("Keras", keras.__version__, TESTED_VERSION):
    from keras.src.backend.common import global_state
    from keras.src.trainers import compile_utils

# The class that adds up the losses of a model's outputs, and keeps the mean of each.
CompileLoss = compile_utils.CompileLoss
OPTIMIZED_VARIABLES = "_trainable_variables"
# The methods in which `SwapEMAWeights` writes the weights, and the one in which `TensorBoard` logs them.
EMA_SWAPS = ("_swap_variables", "_finalize_ema_values")
LOG_WEIGHTS = "_log_weights"
# The attributes in which Keras lists all that an object owns.
INVENTORIES = (
    OPTIMIZED_VARIABLES,
    "_non_trainable_variables",
    "_variables",
    "_layers",
    "_metrics",
    "_seed_generators",
)


def unwrap(item: Any) -> Any:
    """Returns a Keras variable's own tf.Variable. Its `value` would be a cast, under mixed precision."""
    return item._value if isinstance(item, keras.Variable) else item


def is_built_in(item: Any) -> bool:
    """Returns whether an object's class is one of Keras's own, and no subclass of a user's."""
    return type(item).__module__.startswith("keras.")


def own_variables(owner: Any) -> list[Any]:
    """Returns the variables of an optimizer or a metric, without those of the metrics within it."""
    return list(owner._variables)


def variables_and_slots(optimizer: Any) -> tuple[list[Any], list[Any]]:
    return optimizer._trainable_variables, optimizer._variables


def adagrad_accumulator(optimizer: Any, variable: Any) -> Any:
    return optimizer._accumulators[optimizer._get_variable_index(variable)]


def adam_slots(optimizer: Any, variable: Any) -> list[Any]:
    """Returns a variable's momentum and velocity, and with `amsgrad` its largest velocity."""
    kinds = (
        optimizer._momentums,
        optimizer._velocities,
        *([optimizer._velocity_hats] if optimizer.amsgrad else []),
    )
    return [kind[optimizer._get_variable_index(variable)] for kind in kinds]


def compiled_metrics(model: Any) -> list[Any]:
    """Returns the metrics that `compile` was given, which Keras lists only after the first step."""
    kinds = ("metrics", "weighted_metrics") if model.compiled else ()
    return [getattr(model._compile_metrics, f"_user_{kind}", None) for kind in kinds]


def symbolic_inputs(model: Any) -> Any:
    return getattr(model, "_functional", model).input


def is_global_seed(variable: Any) -> bool:
    """Keras makes this variable when it is first needed, which may be in a scope. It belongs to no model."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return generator is not None and unwrap(generator.state) is variable


def call_arguments(layer: Any, training: Any, mask: Any) -> dict[str, Any]:
    """Returns those of the two that a layer's `call` takes."""
    taken = {"training": training} if layer._call_has_training_arg else {}
    return taken | ({"mask": mask} if layer._call_has_mask_arg and mask is not None else {})
