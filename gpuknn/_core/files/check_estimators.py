"""Checks each estimator's fitted attributes, and that they agree with its structure."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ..._engines.graph import MAX_DEGREE
from ..._engines.index import MARGIN, USUAL
from ...cluster._base import _FORMAT as _KMEANS_FORMAT
from ..base.metrics import METRIC_NAMES
from .check_structures import Rows, check_format, check_graph, check_lists, check_rows
from .check_updates import check_calibration
from .delegated import check_delegate
from .fields import FLOATS, REALS, Fields

_INDEX_METRICS = ("cosine", "euclidean", "inner_product", "sqeuclidean")


def check_kmeans(state: Fields) -> None:
    """Its centres may have been replaced, or assigned with no fit. Each query checks them too."""
    check_format(state, "_format", _KMEANS_FORMAT)
    width = None
    if "n_features_in_" in state:
        width = _check_features(state)
        state.choice("_fitted_metric", ["euclidean", "cosine"])
    if "_fitted_sparse" in state:
        state.instance("_fitted_sparse", bool)
    _check_output_config(state)
    if isinstance(centres := state.unchecked("cluster_centers_"), list):
        return
    if not (centres := state.array("cluster_centers_", REALS, (None, width))).size:
        raise state.error("cluster_centers_", f"must not be empty, but has shape {centres.shape}")


def check_minibatch(state: Fields) -> None:
    """It also has what the next `partial_fit` starts from."""
    check_kmeans(state)
    if "n_steps_" in state:
        state.integer("n_steps_", 1)
        state.integer("n_features_in_", 1)
        state.integer("_batch_size", 1)
        state.integer("_rows_since_reassignment", 0)
        state.instance("_random_state", np.random.RandomState)
        state.array("_counts", [np.float64], (None,), minimum=0)
        if "_means" in state:
            state.array("_means", [np.float64], (None, None))
        if "_weight_exponent" in state:
            state.integer("_weight_exponent", -1074, 1024)


def check_nearest_neighbors(state: Fields) -> None:
    _check_exact(state, can_change=True)


def check_transformer(state: Fields) -> None:
    count = _check_exact(state).size
    state.integer("_n_features_out", count, count)


def check_regressor(state: Fields) -> None:
    shape = _check_exact(state).size, None if state.instance("_outputs_2d", bool) else 1
    with state.sequence("_targets") as targets:
        if not targets.array("0", FLOATS, shape).size:
            raise targets.error("0", "must not be empty")


def check_classifier(state: Fields) -> None:
    """For each output it has the rows' places among the classes, and what a vote answers with."""
    count = _check_exact(state).size
    outputs = [(state, "classes_")]
    if state.instance("outputs_2d_", bool):
        listed = state.sequence("classes_")
        outputs = [(listed, str(place)) for place in range(max(len(listed.unread()), 2))]
    dtype = outputs[0][0].instance(outputs[0][1], np.ndarray).dtype
    with state.sequence("_targets") as targets:
        for output, (owner, key) in enumerate(outputs):
            classes = owner.array(key, [dtype], (None,))
            targets.numbers(f"{2 * output}", [np.int32], (1, count), len(classes))
            table = (classes if dtype in REALS else np.arange(len(classes)))[None]
            if (targets.array(f"{2 * output + 1}", [table.dtype], table.shape) != table).any():
                raise owner.error(key, "disagrees with the classes that were fitted")


def check_ivf_flat(state: Fields) -> None:
    rows = _check_index(state, ["n_probes"])
    check_lists(state, "_fitted", rows, state.integer("n_lists_", 1), has_codes=False)


def check_ivf_pq(state: Fields) -> None:
    rows = _check_index(state, ["n_probes", "n_candidates"])
    check_lists(state, "_fitted", rows, state.integer("n_lists_", 1), has_codes=True)


def check_cagra(state: Fields) -> None:
    rows = _check_index(state, ["itopk_size"])
    degree = state.integer("graph_degree_", 0, MAX_DEGREE)
    state.integer("intermediate_graph_degree_", degree, MAX_DEGREE)
    state.choice("build_algo_", ["brute_force", "ivf_pq", "nn_descent"])
    check_graph(state, "_fitted", rows, degree)


def _check_features(state: Fields) -> int:
    """Return the width."""
    width = state.integer("n_features_in_", 1)
    if "feature_names_in_" in state:
        names = state.array("feature_names_in_", [object], (width,))
        if not all(isinstance(name, str) for name in names):
            raise state.error("feature_names_in_", "must hold strings")
    return width


def _check_output_config(state: Fields) -> None:
    """This is where ``set_output`` keeps its setting."""
    if "_sklearn_output_config" in state:
        with state.section("_sklearn_output_config") as config:
            if "transform" in config:
                config.instance("transform", str)


def _check_exact(state: Fields, *, can_change: bool = False) -> Rows:
    if "_delegate" in state:
        check_delegate(state, "_delegate", rows := _check_neighbors(state, None))
    else:
        rows = _check_neighbors(state, METRIC_NAMES)._replace(can_change=can_change)
        check_rows(state, "_fitted", rows)
        if "_integer_codes" in state:
            magnitudes, numbers = state.array("_integer_codes", [np.uint64], (2, None))
            is_ascending = (magnitudes[1:] > magnitudes[:-1]).all()
            if not is_ascending or (np.sort(numbers) != np.arange(len(numbers)) + 2).any():
                raise state.error("_integer_codes", "must number distinct integers, in order")
    return rows


def _check_neighbors(state: Fields, metrics: Collection[str] | None) -> Rows:
    """With no ``metrics``, any name will do."""
    state.instance("device_", str)
    state.instance("effective_metric_params_", dict)
    _check_output_config(state)
    count, width = state.integer("n_samples_fit_", 1), _check_features(state)
    metric = state.instance("effective_metric_", str)
    return Rows(count, width, state.choice("effective_metric_", metrics or [metric]))


def _check_index(state: Fields, tunables: list[str]) -> Rows:
    rows = _check_neighbors(state, _INDEX_METRICS)
    state.integer("_n_features_out", rows.size, rows.size)
    tunables = [*tunables, MARGIN, USUAL]
    check_calibration(state, tunables)
    return rows._replace(can_change=True, tunables=tunables)
