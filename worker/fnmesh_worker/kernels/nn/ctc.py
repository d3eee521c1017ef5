"""Connectionist temporal classification. Logits are [time, batch, classes], and the last class is blank."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.nn.activations import log_softmax
from fnmesh_worker.kernels.registry import Array, host_kernel

Labels = tuple[int, ...]


def _examples(logits: Tensor, lengths: Tensor) -> list[Tensor]:
    if logits.ndim != 3 or 0 in logits.shape[::2] or lengths.ndim != 1:
        raise invalid(
            "inputs must be [time, batch, classes], with some time and classes, and sequence_length [batch], "
            f"not {logits.shape} and {lengths.shape}"
        )
    if len(lengths) != logits.shape[1] or (lengths > len(logits)).any():
        raise failed_precondition(
            f"sequence_length {lengths.tolist()} must be {logits.shape[1]} lengths of at most {len(logits)}"
        )
    return [logits[: max(length, 0), example] for example, length in enumerate(lengths.tolist())]


def _collapsed(labels: Iterable[int], collapse: bool) -> Labels:
    return tuple(label for label, _ in itertools.groupby(labels)) if collapse else tuple(labels)


def _sparse(sequences: Sequence[Labels]) -> tuple[Tensor, Tensor, Tensor]:
    indices = [(row, column) for row, labels in enumerate(sequences) for column in range(len(labels))]
    values = np.fromiter(itertools.chain(*sequences), np.int64)
    return (
        np.reshape(indices, (-1, 2)),
        values,
        np.array([len(sequences), max(map(len, sequences), default=0)]),
    )


def _arrivals(emissions: Tensor, states: Tensor, blank: int, merge_repeated: bool) -> Tensor:
    """Returns the log probability of getting to each state at each time, before that time's emission."""
    stay = np.where((states == blank) | merge_repeated, 0, -np.inf)
    skip = np.where((states[2:] != blank) & ((states[2:] != states[:-2]) | (not merge_repeated)), 0, -np.inf)
    arrivals = np.full(emissions.shape, -np.inf)
    arrivals[0, :2] = 0
    for time in range(1, len(emissions)):
        before = arrivals[time - 1] + emissions[time - 1]
        now = before + stay
        now[1:] = np.logaddexp(now[1:], before[:-1])
        now[2:] = np.logaddexp(now[2:], before[:-2] + skip)
        arrivals[time] = now
    return arrivals


def _loss_and_gradient(logits: Tensor, labels: Labels, merge_repeated: bool) -> tuple[float, Array]:
    log_probabilities, blank = log_softmax(np, logits.astype(np.float64)), logits.shape[1] - 1
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    emissions = log_probabilities[:, states]
    forward = _arrivals(emissions, states, blank, merge_repeated)
    backward = _arrivals(emissions[::-1, ::-1], states[::-1], blank, merge_repeated)[::-1, ::-1]
    through = forward + emissions + backward
    likelihood = np.logaddexp.reduce(through[0])
    gradient = np.exp(log_probabilities)
    if likelihood > -np.inf:
        np.subtract.at(gradient.T, states, np.exp(through - likelihood).T)
    return -likelihood, gradient


def _targets(indices: Tensor, values: Tensor, batch: int, blank: int) -> list[list[int]]:
    if values.ndim != 1 or indices.shape != (values.size, 2):
        raise invalid(f"label indices and values must be [n, 2] and [n], not {indices.shape}, {values.shape}")
    require_in_range(indices[:, 0], batch, "labels_indices")
    places = list(map(tuple, indices.tolist()))
    if any(first >= second for first, second in itertools.pairwise(places)):
        raise invalid("labels_indices are out of order or repeated; sort them with tf.sparse.reorder")
    targets: list[list[int]] = [[] for _ in range(batch)]
    for (example, _), label in zip(places, values.tolist()):
        targets[example].append(label)
    for example, labels in enumerate(targets):
        if not labels:
            raise invalid(f"example {example} has no labels; give it the blank to mean an empty sequence")
        while labels and labels[-1] >= blank:
            labels.pop()
        require_in_range(np.array(labels, np.int64), blank, "labels")
    return targets


@host_kernel("CTCLoss")
def ctc_loss(
    logits: Tensor,
    indices: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Tensor, Tensor]:
    if logits.ndim != 3 or 0 in logits.shape or lengths.shape != logits.shape[1:2]:
        raise invalid(
            "inputs must be [time, batch, classes] and not empty, and sequence_length [batch], "
            f"not {logits.shape} and {lengths.shape}"
        )
    require_in_range(lengths, len(logits) + 1, "sequence_length")
    losses, gradient = np.zeros(len(lengths)), np.zeros_like(logits)
    targets = _targets(indices, values, len(lengths), logits.shape[2] - 1)
    for example, (steps, target) in enumerate(zip(_examples(logits, lengths), targets)):
        labels = _collapsed(target, preprocess_collapse_repeated)
        if len(steps) >= max(len(labels), 1):
            losses[example], gradient[: len(steps), example] = _loss_and_gradient(
                steps, labels, ctc_merge_repeated
            )
        elif labels and not ignore_longer_outputs_than_inputs:
            raise invalid(
                f"example {example} has {len(labels)} labels but only {len(steps)} steps; "
                "set ignore_longer_outputs_than_inputs to skip it"
            )
    return losses, gradient


@host_kernel("CTCGreedyDecoder")
def greedy_decoder(
    logits: Tensor, lengths: Tensor, *, merge_repeated: bool, blank_index: int
) -> tuple[Tensor, ...]:
    examples, classes = _examples(logits, lengths), logits.shape[2]
    if not -classes <= blank_index < classes:
        raise invalid(f"blank_index is {blank_index}, but must be in [{-classes}, {classes})")
    paths = [_collapsed(steps.argmax(1).tolist(), merge_repeated) for steps in examples]
    decoded = [tuple(label for label in path if label != blank_index % classes) for path in paths]
    return *_sparse(decoded), np.reshape([-steps.max(1).sum() for steps in examples], (-1, 1))


def _beam_search(logits: Tensor, width: int) -> tuple[list[Labels], Array]:
    """Returns the likeliest label sequences and their log probabilities, best first."""
    prefixes: list[Labels] = [()]
    # The log probabilities of each prefix by paths that end in a blank, and in its last label.
    in_blank, in_label = np.zeros(1), np.full(1, -np.inf)
    blank = logits.shape[1] - 1
    for step in log_softmax(np, logits.astype(np.float64)):
        totals = np.logaddexp(in_blank, in_label)
        last = np.array([prefix[-1] if prefix else blank for prefix in prefixes], np.int64)
        extended = np.where(last[:, None] == np.arange(blank), in_blank[:, None], totals[:, None]) + step[:-1]
        in_blank, in_label = totals + step[blank], in_label + step[last]
        rows = {prefix: row for row, prefix in enumerate(prefixes)}
        for row, prefix in enumerate(prefixes):
            if prefix and (parent := rows.get(prefix[:-1])) is not None:
                in_label[row] = np.logaddexp(in_label[row], extended[parent, prefix[-1]])
                extended[parent, prefix[-1]] = -np.inf
        in_blank, in_label = (
            np.append(in_blank, np.full(extended.size, -np.inf)),
            np.append(in_label, extended),
        )
        totals = np.logaddexp(in_blank, in_label)
        best = np.argsort(-totals, kind="stable")[:width]
        best = best[(best < len(prefixes)) | (totals[best] > -np.inf)]
        growths = (divmod(index - len(prefixes), max(blank, 1)) for index in best.tolist())
        prefixes = [
            prefixes[index] if parent < 0 else (*prefixes[parent], label)
            for index, (parent, label) in zip(best.tolist(), growths)
        ]
        in_blank, in_label = in_blank[best], in_label[best]
    return prefixes, np.logaddexp(in_blank, in_label)


@host_kernel("CTCBeamSearchDecoder")
def beam_search_decoder(
    logits: Tensor, lengths: Tensor, *, beam_width: int, top_paths: int, merge_repeated: bool
) -> tuple[Array, ...]:
    beams = [_beam_search(steps, beam_width) for steps in _examples(logits, lengths)]
    if any(len(prefixes) < top_paths for prefixes, _ in beams):
        raise invalid(f"the search found fewer than top_paths={top_paths} paths; lower it or widen the beam")
    ranked = [
        _sparse([_collapsed(prefixes[rank], merge_repeated) for prefixes, _ in beams])
        for rank in range(top_paths)
    ]
    return *zip(*ranked), np.reshape([scores[:top_paths] for _, scores in beams], (-1, top_paths))
