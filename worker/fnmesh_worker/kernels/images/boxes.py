"""Non-maximum suppression, and drawing boxes. A box is [y1, x1, y2, x2]."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.math.ranking import descending_order
from fnmesh_worker.kernels.nn.windows import require_shape
from fnmesh_worker.kernels.registry import Array, host_kernel

# How much some boxes overlap chosen ones. Both are given by indices, which broadcast.
Overlap: TypeAlias = Callable[[Tensor, Tensor], Array]

_BLOCK = 32
# The first try at suppressing several classes takes this many of the best scores for each wanted detection.
_CANDIDATES_PER_DETECTION = 4
# Each further try takes this many times as many.
_GROWTH = 8

_PALETTE = {
    "yellow": (1, 1, 0, 1),
    "blue": (0, 0, 1, 1),
    "red": (1, 0, 0, 1),
    "lime": (0, 1, 0, 1),
    "purple": (0.5, 0, 0.5, 1),
    "olive": (0.5, 0.5, 0, 1),
    "maroon": (0.5, 0, 0, 1),
    "navy": (0, 0, 0.5, 1),
    "aqua": (0, 1, 1, 1),
    "fuchsia": (1, 0, 1, 1),
}


def _scalar(value: Tensor, name: str, low: float = -np.inf, high: float = np.inf) -> float:
    if value.ndim or value < low or value > high:
        raise invalid(f"{name} must be a scalar in [{low}, {high}], not {value.tolist()}")
    return float(value)


def _intersection_over_union(boxes: Tensor) -> Overlap:
    y1, x1, y2, x2 = boxes.astype(np.float32).T
    top, left, bottom, right = np.minimum(y1, y2), np.minimum(x1, x2), np.maximum(y1, y2), np.maximum(x1, x2)
    areas = (bottom - top) * (right - left)

    def overlap(others: Tensor, chosen: Tensor) -> Array:
        height = np.minimum(bottom[others], bottom[chosen]) - np.maximum(top[others], top[chosen])
        width = np.minimum(right[others], right[chosen]) - np.maximum(left[others], left[chosen])
        shared = np.maximum(height, 0) * np.maximum(width, 0)
        ratios = np.where(shared > 0, shared / (areas[others] + areas[chosen] - shared), 0)
        # In float16, this rounding decides whether an overlap passes the threshold.
        return ratios.astype(boxes.dtype, copy=False).astype(np.float32, copy=False)

    return overlap


def _select(
    scores: Tensor, overlap: Overlap, limit: int, most_overlap: float, least_score: float, sigma: float = 0
) -> Iterator[tuple[int, float]]:
    """Yields the best box and its score, and drops those that it overlaps or, given a sigma, fades them."""
    candidates = np.flatnonzero(scores > least_score)
    scores = scores[candidates].astype(np.float32)
    if sigma > 0:
        return itertools.islice(_fading(candidates, scores, overlap, least_score, sigma), limit)
    return itertools.islice(_dropping(candidates, scores, overlap, most_overlap), limit)


def _dropping(
    candidates: Tensor, scores: Tensor, overlap: Overlap, most_overlap: float
) -> Iterator[tuple[int, float]]:
    """Takes the boxes a block at a time, best first, since most callers stop long before the last."""
    if not len(candidates):
        return
    # The best comes before any sort, since a merge of many classes asks most of them for no other.
    chosen = candidates[[scores.argmax()]]
    yield int(chosen[0]), float(scores.max())
    order = descending_order(np, scores)
    for start in range(1, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        block = block[(overlap(candidates[block], chosen[:, None]) <= most_overlap).all(0)]
        boxes, is_left = candidates[block], np.ones(len(block), bool)
        spared = overlap(boxes, boxes[:, None]) <= most_overlap
        for place, found in enumerate(zip(boxes.tolist(), scores[block].tolist())):
            if is_left[place]:
                yield found
                is_left[place + 1 :] &= spared[place, place + 1 :]
        chosen = np.concatenate([chosen, boxes[is_left]])


def _fading(
    candidates: Tensor, scores: Tensor, overlap: Overlap, least_score: float, sigma: float
) -> Iterator[tuple[int, float]]:
    while len(candidates):
        best = scores.argmax()
        yield int(candidates[best]), float(scores[best])
        overlaps = overlap(candidates, candidates[best])
        scores = scores * np.exp(-0.5 / sigma * overlaps * overlaps)
        keep = scores > least_score
        keep[best] = False
        candidates, scores = candidates[keep], scores[keep]


@host_kernel("NonMaxSuppressionV5")
def soft_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor,
    sigma: Tensor,
    *,
    pad_to_max_output_size: bool,
) -> tuple[list[int], list[float], int]:
    if scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise invalid(f"boxes and scores must be [n, 4] and [n], not {boxes.shape} and {scores.shape}")
    limit = int(_scalar(max_output_size, "max_output_size", 0))
    selected = _select(
        scores,
        _intersection_over_union(boxes),
        limit,
        _scalar(iou_threshold.astype(boxes.dtype), "iou_threshold", 0, 1),
        _scalar(score_threshold, "score_threshold"),
        _scalar(sigma, "soft_nms_sigma", 0),
    )
    chosen = dict(selected)
    padding = limit - len(chosen) if pad_to_max_output_size else 0
    return [*chosen] + [0] * padding, [*chosen.values()] + [0.0] * padding, len(chosen)


@host_kernel("NonMaxSuppressionV4")
def counted_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor,
    *,
    pad_to_max_output_size: bool,
) -> tuple[list[int], int]:
    limits = max_output_size, iou_threshold, score_threshold
    chosen, _, count = soft_suppression(
        boxes, scores, *limits, np.zeros(()), pad_to_max_output_size=pad_to_max_output_size
    )
    return chosen, count


@host_kernel("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
) -> list[int]:
    limits = max_output_size, iou_threshold, np.array(-np.inf) if score_threshold is None else score_threshold
    return counted_suppression(boxes, scores, *limits, pad_to_max_output_size=False)[0]


@host_kernel("NonMaxSuppression")
def suppression_v1(
    boxes: Tensor, scores: Tensor, max_output_size: Tensor, *, iou_threshold: float
) -> list[int]:
    return suppression(boxes, scores, max_output_size, np.array(iou_threshold))


@host_kernel("NonMaxSuppressionWithOverlaps")
def suppression_with_overlaps(
    overlaps: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    overlap_threshold: Tensor,
    score_threshold: Tensor,
) -> list[int]:
    if scores.ndim != 1 or overlaps.shape != scores.shape * 2:
        raise invalid(f"overlaps and scores must be [n, n] and [n], not {overlaps.shape} and {scores.shape}")
    selected = _select(
        scores,
        lambda others, chosen: overlaps[others, chosen],
        int(_scalar(max_output_size, "max_output_size", 0)),
        _scalar(overlap_threshold, "overlap_threshold"),
        _scalar(score_threshold, "score_threshold"),
    )
    return [index for index, _ in selected]


def _detections(
    boxes: Tensor, scores: Tensor, per_class: int, most_overlap: float, least_score: float
) -> Iterator[tuple[float, ...]]:
    """Yields the box, the score and the class of each of an image's detections, best first."""
    overlap_of = functools.cache(lambda column: _intersection_over_union(boxes[:, column]))
    columns = boxes.shape[1]
    by_class = [
        zip(
            _select(scores[:, label], overlap_of(label % columns), per_class, most_overlap, least_score),
            itertools.repeat(label),
        )
        for label in np.flatnonzero((scores > least_score).any(0)).tolist()
    ]
    # A class is worked through only as far as its boxes are among the best of all.
    for (index, score), label in heapq.merge(*by_class, key=lambda found: -found[0][1]):
        yield (*boxes[index, label % columns].tolist(), score, label)


def _falling_bounds(scores: Tensor, count: int, least_score: float) -> Iterator[float]:
    """Yields bounds that about `count` scores pass, then ever more, and at last `least_score`.

    No box suppresses a better one, so the best scores alone give the first detections.
    """
    while count < scores.size // _GROWTH:
        bound = float(np.partition(scores, -count, None)[-count])
        if not bound > least_score:
            break
        yield bound
        count *= _GROWTH
    yield least_score


@host_kernel("CombinedNonMaxSuppression")
def combined_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_per_class: Tensor,
    max_total: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if scores.ndim != 3 or boxes.shape not in ((*scores.shape[:2], 1, 4), (*scores.shape, 4)):
        raise invalid(
            "boxes must be [batch, n, 1 or classes, 4] and scores [batch, n, classes], "
            f"not {boxes.shape} and {scores.shape}"
        )
    batch, _, classes = scores.shape
    per_class = int(_scalar(max_per_class, "max_output_size_per_class", 1))
    total = int(_scalar(max_total, "max_total_size", 1))
    total = min(total, per_class * classes) if pad_per_class else total
    most_overlap = _scalar(iou_threshold, "iou_threshold", 0, 1)
    least_score = _scalar(score_threshold, "score_threshold")
    # Each row is a box, its score and its class.
    detections, counts = np.zeros((batch, total, 6), np.float32), np.zeros(batch, np.int32)
    for image in range(batch):
        for bound in _falling_bounds(scores[image], _CANDIDATES_PER_DETECTION * total, least_score):
            found = _detections(boxes[image], scores[image], per_class, most_overlap, bound)
            if len(best := list(itertools.islice(found, total))) == total:
                break
        detections[image, : len(best)], counts[image] = np.reshape(best, (-1, 6)), len(best)
    kept = detections[..., :4]
    return kept.clip(0, 1) if clip_boxes else kept, detections[..., 4], detections[..., 5], counts


@host_kernel("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw_boxes(images: Tensor, boxes: Tensor, colours: Tensor | None = None) -> Tensor:
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or boxes.ndim != 3:
        raise invalid(
            f"images must be [batch, height, width, 1, 3 or 4] and boxes [batch, n, 4], "
            f"not {images.shape} and {boxes.shape}"
        )
    batch, height, width, depth = images.shape
    require_shape(boxes, (batch, boxes.shape[1], 4), "boxes")
    if colours is not None and (colours.ndim != 2 or colours.shape[1] < depth):
        raise invalid(f"colors must be a matrix of at least {depth} columns, not of shape {colours.shape}")
    if colours is None or colours.size == 0:
        colours = np.ones((1, 1)) if depth == 1 else np.array([*_PALETTE.values()])
    canvas = images.copy()
    corners = (boxes * np.array([height - 1, width - 1] * 2, np.float32)).astype(np.int64)
    for image, number in np.ndindex(boxes.shape[:2]):
        top, left, bottom, right = corners[image, number].tolist()
        if top > bottom or left > right or bottom < 0 or right < 0:
            continue
        colour = colours[number % len(colours), :depth]
        rows = [row for row in (top, bottom) if 0 <= row < height]
        columns = [column for column in (left, right) if 0 <= column < width]
        canvas[image][rows, max(left, 0) : right + 1] = colour
        canvas[image][max(top, 0) : bottom + 1, columns] = colour
    return canvas
