"""The oracle's cases again, with NaN, infinities, signed zeros, overflow, ties and cancellation.

Each engine must put NaN and infinities where TensorFlow does, and give its indices. `special_exceptions.py`
lists where that cannot be asked.
"""

import functools
import zlib

import ml_dtypes
import numpy as np
import pytest

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_worker.kernels.registry import static_slots
from tests.kernels import oracle
from tests.kernels.special_exceptions import WITHOUT_ANSWER, WITHOUT_ORACLE


def planted(values):
    """Returns a change that puts some of the values into an array, at least one of them."""

    def change(x, rng):
        is_planted = rng.random(x.shape) < 0.1
        is_planted.flat[rng.integers(x.size)] = True
        return np.where(is_planted, rng.choice(values(float(ml_dtypes.finfo(x.dtype).max)), x.shape), x)

    return change


KINDS = {
    "nan": planted(lambda most: [np.nan, -np.nan]),
    "inf": planted(lambda most: [np.inf, -np.inf]),
    "zeros": lambda x, rng: np.where(rng.random(x.shape) < 0.6, rng.choice([0.0, -0.0], x.shape), x),
    "overflow": planted(lambda most: [most**0.6, -(most**0.6), 800, -800]),
    "ties": lambda x, rng: np.round(x.astype(np.float64)),
    "cancellation": lambda x, rng: x.astype(np.float64) + 100,
}


def float_slots(case):
    try:
        static = static_slots(case.op, oracle._node_attrs(case))
    except Error:
        return []
    arrays = map(oracle._plain, oracle._flat(case.inputs))
    return [i for i, x in enumerate(arrays) if dtypes.is_float(x.dtype) and x.size and i not in static]


def cases_by_op():
    by_op = {}
    for module in oracle.family_modules():
        for case in filter(float_slots, getattr(module, "CASES", ())):
            by_op.setdefault(case.op, []).append(case)
    return by_op


CASES = cases_by_op()


@np.errstate(all="ignore")
def variants(case, number):
    """Yields each kind, in the first float input and in one other."""
    rng, slots = np.random.default_rng(zlib.crc32(f"{case.op}{number}".encode())), float_slots(case)
    for kind, change in KINDS.items():
        for slot in {slots[0], rng.choice(slots[1:] or slots)}:
            x = oracle._plain(oracle._flat(case.inputs)[slot])
            with np.errstate(all="ignore"):
                new = np.asarray(change(x, rng)).astype(x.dtype)
            yield kind, oracle._changed(case, f"{kind} in input {slot}", lambda i, a: new if i == slot else a)  # noqa: B023


@np.errstate(all="ignore")
def difference(got, want, tolerance):
    """Describes the first element that differs by more than rounding, if there is one."""
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return f"shape {got.shape}, not {want.shape}"
    if want.dtype.kind == "c":
        return difference(*(np.stack([x.real, x.imag]) for x in (got, want)), tolerance)
    if dtypes.is_float(want.dtype):
        bound = max(tolerance or 0, 0.05 if want.dtype.itemsize == 2 else 2e-3)
        got, want = got.astype(np.float64), want.astype(np.float64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        same = np.isclose(got, want, 0, bound * scale, equal_nan=True)
    else:
        same = got == want
    return next((f"{got[at]}, not {want[at]}" for at in map(tuple, np.argwhere(~np.asarray(same)))), None)


def faults(case, number):
    engines = {run.__name__: run for run in oracle._backends(case)}
    if "_run_compiled" in engines:
        engines["_run_compiled"] = functools.partial(oracle._run_compiled, built={})
    engines.update(zip(["_run_form"], oracle._forms(case)))
    for kind, variant in variants(case, number):
        answers = {engine: oracle._run_kernel(variant, run) for engine, run in engines.items()}
        if kind in WITHOUT_ANSWER.get(case.op, ()):
            continue
        has_oracle, view = kind not in WITHOUT_ORACLE.get(case.op, ()), case.view or list
        want = oracle._run_tensorflow(variant) if has_oracle else next(iter(answers.values()))
        for engine, got in answers.items():
            if got is None or (isinstance(got, Error) and isinstance(want, Exception)):
                continue
            if isinstance(got, Error) or isinstance(want, Exception):
                found = [f"only one fails: {(got if isinstance(got, Error) else want).message[:60]}"]
            else:
                found = [difference(a, b, case.tolerance) for a, b in zip(view(got), view(want), strict=True)]
            yield from (f"{case.op} {number}, {variant.label}, {engine}: {text}" for text in found if text)


@pytest.mark.long
@pytest.mark.parametrize("op", CASES)
def test_special_values_give_tensorflows_results_on_every_engine(op):
    found = [fault for number, case in enumerate(CASES[op]) for fault in faults(case, number)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_pixel_that_is_not_finite_reaches_only_its_neighbours_in_a_filtered_image(value):
    def resized(pixel):
        image = oracle.normal(1, 20, 20, 1)
        image[0, 6, 11] = pixel
        return oracle.case("ScaleAndTranslate", image, [7, 7], [0.35, 0.35], [0.1, 0.1])

    (plain,), (bright,) = (oracle._run_tensorflow(resized(pixel)) for pixel in (0, 1e9))
    with np.errstate(all="ignore"):
        want = np.where(plain == bright, plain, np.sign(bright) * value)
    assert 0 < np.isfinite(want).sum() < want.size
    for run in (oracle._run_on_host, oracle._run_compiled):
        oracle.assert_same(oracle._run_kernel(resized(value), run)[0], want)
