"""Pooling over cells whose random boundaries shrink an image by a ratio that need not be whole."""

import numpy as np

from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.images.resampling import Resampling
from fnmesh_worker.kernels.images.resizing import image_size
from fnmesh_worker.kernels.nn.windows import Shape, as_shape, require_shape
from fnmesh_worker.kernels.random.philox import FLOAT64, Stream, to_uniform
from fnmesh_worker.kernels.random.sequences import next_stream
from fnmesh_worker.kernels.registry import Array, host_kernel


def _shuffled_edges(words: Tensor, length: int, cells: int) -> Array:
    widths = [length // cells + (cell < length % cells) for cell in range(cells)]
    for cell, word in enumerate(words.tolist()[: cells - 1]):
        other = cell + word % (cells - cell)
        widths[cell], widths[other] = widths[other], widths[cell]
    return np.cumsum([0, *widths])


def _evenly_spaced_edges(draw: float, length: int, cells: int) -> Array:
    """Chooses the edges of cells by one random shift, small enough to leave the first and last cells as wide
    as the others may be.
    """
    ratio, narrow = length / cells, length // cells
    shift = draw * min((narrow + 2) / ratio - 1, (length + 1 - narrow) / ratio - (cells - 1))
    return np.array([0, *(np.ceil(ratio * (np.arange(1, cells) + shift)) - 1), length], np.int64)


def _edges(
    x: Tensor, ratios: tuple[float, ...], pseudo_random: bool, deterministic: bool, seeds: Shape
) -> list[Tensor]:
    lengths = image_size(x.shape)
    if len(ratios) != 4 or not all(1 <= ratio <= length for ratio, length in zip(ratios, x.shape)):
        raise invalid(f"pooling_ratio {ratios} must have a ratio from 1 to the size for each of {x.shape}")
    if ratios[0] != 1 or ratios[3] != 1:
        raise unimplemented(f"pooling_ratio must be 1 in the batch and channel dimensions: {ratios}")
    if any(seeds) and not deterministic:
        raise invalid("seed and seed2 must be 0 unless deterministic is true")
    key, high = np.array(seeds, np.int64).view(np.uint64)
    stream = Stream(np, key, np.uint64(0), high) if deterministic else next_stream(np, None, 0)
    edges, used = [], 0
    for length, ratio in zip(lengths, ratios[1:]):
        cells = int(length / np.float32(ratio))
        blocks = stream.blocks(used + np.arange(1 if pseudo_random else -(-cells // 4), dtype=np.uint64))
        used += len(blocks)
        if pseudo_random:
            edges.append(_evenly_spaced_edges(to_uniform(blocks, FLOAT64)[0, 0], length, cells))
        else:
            edges.append(_shuffled_edges(blocks.ravel(), length, cells))
    return edges


def _cells(shape: Shape, edges: list[Tensor], overlapping: bool) -> list[Resampling]:
    """Returns the mean of each cell along each axis. Narrow cells repeat their last index, with no weight."""
    cells = []
    for length, edge in zip(image_size(shape), edges):
        if edge.ndim != 1 or len(edge) < 2 or edge[0] < 0 or edge[-1] > length or (np.diff(edge) < 1).any():
            raise invalid(f"a pooling sequence must increase within [0, {length}], unlike {edge.tolist()}")
        first, last = edge[:-1, None], np.minimum(edge[1:, None] - 1 + overlapping, length - 1)
        indices = first + np.arange((last - first).max() + 1)
        cells.append(Resampling(np.minimum(indices, last), (indices <= last) / (last - first + 1)))
    return cells


@host_kernel("FractionalMaxPool")
def fractional_max_pool(
    x: Tensor,
    *,
    pooling_ratio: tuple[float, ...],
    pseudo_random: bool,
    overlapping: bool,
    deterministic: bool,
    seed: int,
    seed2: int,
) -> tuple[Tensor, ...]:
    edges = _edges(x, pooling_ratio, pseudo_random, deterministic, (seed, seed2))
    rows, columns = _cells(x.shape, edges, overlapping)
    return x[:, rows.indices].max(2)[:, :, columns.indices].max(3), *edges


@host_kernel("FractionalAvgPool")
def fractional_avg_pool(
    x: Tensor,
    *,
    pooling_ratio: tuple[float, ...],
    pseudo_random: bool,
    overlapping: bool,
    deterministic: bool,
    seed: int,
    seed2: int,
) -> tuple[Tensor, ...]:
    edges = _edges(x, pooling_ratio, pseudo_random, deterministic, (seed, seed2))
    rows, columns = _cells(x.shape, edges, overlapping)
    inside = (rows.weights > 0)[:, :, None, None, None] & (columns.weights > 0)[:, :, None]
    # Dividing last keeps the mean of integers exact.
    totals = (x[:, rows.indices][:, :, :, columns.indices] * inside).sum((2, 4))
    return totals / inside.sum((1, 3)), *edges


@host_kernel("FractionalMaxPoolGrad")
def fractional_max_pool_grad(
    x: Tensor, y: Tensor, grad: Tensor, row_edges: Tensor, column_edges: Tensor, *, overlapping: bool
) -> Tensor:
    rows, columns = (cells.indices for cells in _cells(x.shape, [row_edges, column_edges], overlapping))
    if not x.size:
        raise invalid(f"orig_input must not be empty, but has shape {x.shape}")
    require_shape(y, (len(x), len(rows), len(columns), x.shape[3]), "orig_output")
    require_shape(grad, y.shape, "out_backprop")
    places = np.arange(x.size).reshape(x.shape)[:, rows][:, :, :, columns].transpose(0, 1, 3, 5, 2, 4)
    places = places.reshape(y.size, rows.shape[1] * columns.shape[1])
    winners = places[np.arange(y.size), x.take(places).argmax(1)]
    return np.bincount(winners, grad.ravel(), x.size).reshape(x.shape)


@host_kernel("FractionalAvgPoolGrad")
def fractional_avg_pool_grad(
    input_shape: Tensor, grad: Tensor, row_edges: Tensor, column_edges: Tensor, *, overlapping: bool
) -> Array:
    shape = as_shape(input_shape, "orig_input_tensor_shape")
    rows, columns = _cells(shape, [row_edges, column_edges], overlapping)
    require_shape(grad, (shape[0], len(rows.indices), len(columns.indices), shape[3]), "out_backprop")
    return columns.transposed(shape[2]).apply(rows.transposed(shape[1]).apply(grad.astype(FLOAT64), 1), 2)
