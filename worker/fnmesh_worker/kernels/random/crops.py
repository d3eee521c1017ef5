"""Random crops that cover enough of some object, using the random numbers that TensorFlow would."""

import itertools
from collections.abc import Iterator

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.random.philox import Stream, to_uniform
from fnmesh_worker.kernels.random.sequences import SEEDS, SeededSequence, next_stream
from fnmesh_worker.kernels.registry import host_kernel

Range = tuple[float, ...]
Crop = tuple[Tensor, Tensor, Tensor]

_BLOCKS_AT_A_TIME = 16


def _words(stream: Stream) -> Iterator[int]:
    for first in itertools.count(0, _BLOCKS_AT_A_TIME):
        yield from (
            stream.blocks(np.arange(first, first + _BLOCKS_AT_A_TIME, dtype=np.uint64)).ravel().tolist()
        )


def _propose(words: Iterator[int], height: int, width: int, ratios: Range, areas: Range) -> Tensor | None:
    """Returns the corners of a crop whose aspect ratio and area are in range, if this attempt finds one."""
    draw = to_uniform(np.array([next(words)], np.uint32), np.dtype(np.float32))[0]
    ratio = draw * (np.float32(ratios[1]) - ratios[0]) + ratios[0]
    least, most = (np.float32(share) * width * height for share in areas)
    if least > most or not most:
        return None

    def columns(rows: int) -> int:
        return round(float(rows * ratio))

    shortest, tallest = (round(float(np.sqrt(area / ratio))) for area in (least, most))
    if columns(tallest) > width:
        tallest = int((width + 0.5 - 1e-7) / float(ratio))
        tallest -= columns(tallest) > width
    tallest = min(tallest, height)
    rows = shortest + next(words) % (tallest - shortest + 1) if shortest < tallest else tallest
    rows += bool(rows * columns(rows) < least)
    rows -= bool(rows * columns(rows) > most)
    if not (least <= rows * columns(rows) <= most and 0 < rows <= height and 0 < columns(rows) <= width):
        return None
    top, left = (next(words) % slack if slack else 0 for slack in (height - rows, width - columns(rows)))
    return np.array([top, left, top + rows, left + columns(rows)])


def _covers(crop: Tensor, objects: Tensor, share: Tensor) -> bool:
    areas = (objects[:, 2:] - objects[:, :2]).prod(1).astype(np.float32)
    shared = np.minimum(objects[:, 2:], crop[2:]) - np.maximum(objects[:, :2], crop[:2])
    return bool(((areas >= 1) & (shared.clip(0).prod(1).astype(np.float32) / areas >= share)).any())


def _sample(
    stream: Stream,
    size: Tensor,
    boxes: Tensor,
    share: Tensor,
    ratios: Range,
    areas: Range,
    attempts: int,
    use_image: bool,
) -> Crop:
    if size.shape != (3,) or (size[:2] < 0).any() or boxes.shape[2:] != (4,):
        raise invalid(
            "image_size must be [height, width, channels] and bounding_boxes of shape [batch, n, 4], "
            f"not {size.tolist()} and of shape {boxes.shape}"
        )
    if share.ndim or share < 0 or not ((boxes >= 0) & (boxes <= 1)).all():
        raise invalid("min_object_covered must be a scalar of 0 or more, and bounding_boxes within [0, 1]")
    if len(ratios) != 2 or len(areas) != 2 or min(*ratios, *areas, attempts) <= 0 or max(areas) > 1:
        raise invalid(
            f"aspect_ratio_range {ratios} must be a positive pair, area_range {areas} a pair in (0, 1], "
            f"and max_attempts {attempts} positive"
        )
    if not boxes.size and not use_image:
        raise invalid("there are no bounding boxes; give one, or set use_image_if_no_bounding_boxes")
    height, width = size[:2].tolist()
    whole, extent = np.array([0, 0, height, width]), np.array([height, width] * 2, np.float32)
    objects = (boxes.reshape(-1, 4) * extent).astype(np.int64) if boxes.size else whole[None]
    words = _words(stream)
    proposals = (_propose(words, height, width, ratios, areas) for _ in range(attempts))
    crop = next((crop for crop in proposals if crop is not None and _covers(crop, objects, share)), whole)
    top, left, bottom, right = crop.tolist()
    return (
        np.array([top, left, 0]),
        np.array([bottom - top, right - left, -1]),
        (crop / extent).reshape(1, 1, 4),
    )


@host_kernel("StatelessSampleDistortedBoundingBox")
def crop_from_seed(
    size: Tensor,
    boxes: Tensor,
    share: Tensor,
    seed: Tensor,
    *,
    aspect_ratio_range: Range,
    area_range: Range,
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
) -> Crop:
    limits = aspect_ratio_range, area_range, max_attempts, use_image_if_no_bounding_boxes
    return _sample(Stream.from_seed(np, seed), size, boxes, share, *limits)


@host_kernel("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2", ignores=SEEDS)
def crop_from_sequence(
    size: Tensor,
    boxes: Tensor,
    share: Tensor | None = None,
    *,
    aspect_ratio_range: Range,
    area_range: Range,
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
    min_object_covered: float = 0,
    sequence: SeededSequence | None = None,
) -> Crop:
    share = np.array(min_object_covered, np.float32) if share is None else share
    limits = aspect_ratio_range, area_range, max_attempts, use_image_if_no_bounding_boxes
    return _sample(next_stream(np, sequence, max_attempts), size, boxes, share, *limits)
