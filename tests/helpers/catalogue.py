"""A plain dictionary from ids to rows and labels, and an index that is held to it."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers.oracle import oracle


def as_set(labels):
    return set() if labels is None else set(labels) if isinstance(labels, list) else {labels}


class Catalogue:
    """Mirrors each call on an index. ``items[id]`` is its row's number, values and labels."""

    def __init__(self, index, X, ids=None, labels=None):
        self.index, self.items, self.n_numbers = index.fit(X, ids=ids, labels=labels), {}, 0
        self.has_ids = ids is not None
        self._record(X, ids, labels)

    def add(self, X, ids=None, labels=None):
        assert self.index.add(X, ids=ids, labels=labels) is self.index
        self._record(X, ids, labels)
        return self

    def _record(self, X, ids, labels):
        for place, row in enumerate(X):
            key = self.n_numbers if ids is None else int(ids[place])
            own = as_set(None if labels is None else labels[place])
            self.items.pop(key, None)  # so that the dictionary stays in the order of the numbers
            self.items[key] = self.n_numbers, np.array(row, float), own
            self.n_numbers += 1

    def remove(self, ids):
        assert self.index.remove(ids) is self.index
        for key in ids:
            del self.items[key]
        return self

    def ids(self):
        return np.array(list(self.items), np.int64)

    def numbers(self):
        return np.array([number for number, _, _ in self.items.values()], np.int64)

    def rows(self):
        rows = [row for _, row, _ in self.items.values()]
        return np.array(rows).reshape(len(rows), self.index.n_features_in_)

    def check_contents(self, *, estimates=False):
        index, expected = self.index, np.full(self.n_numbers, -1)
        expected[self.numbers()] = self.ids()
        assert (index.n_samples_fit_, index.n_samples_live_) == (self.n_numbers, len(self.items))
        assert_array_equal(index.ids_, expected)
        stored = index.get_vectors(self.ids()[::-1])
        assert stored.shape == self.rows().shape
        if not estimates:
            assert_array_equal(stored, self.rows()[::-1])

    def distances(self, Q, filter=None, labels=None, include=None, exclude=None):
        """From each query, or else each live row, to the live rows: infinite if not allowed."""
        ids, rows = self.ids(), self.rows()
        full = oracle(rows if Q is None else Q, rows, self.index.effective_metric_)
        if Q is None:
            np.fill_diagonal(full, np.inf)
        if filter is not None:
            full[:, ~filter[self.numbers()]] = np.inf
        if include is not None:
            full[:, ~np.isin(ids, list(include))] = np.inf
        for label in set(() if labels is None else labels):
            lacks = np.array([label not in own for _, _, own in self.items.values()])
            full[np.ix_([each == label for each in labels], lacks)] = np.inf
        for query, own in enumerate(() if exclude is None else exclude):
            full[query, np.isin(ids, own)] = np.inf
        return full

    def places(self, ids):
        place_of = {key: place for place, key in enumerate(self.items)} | {-1: -1}
        return np.array([place_of[key] for key in ids.ravel().tolist()], int).reshape(ids.shape)

    def recall(self, Q, k, *, estimates=False, **wanted):
        """Search, assert all that holds for any answer, and return the share of true neighbours."""
        distances, ids = self.index.kneighbors(Q, k, **wanted)
        full, places = self.distances(Q, **wanted), self.places(ids)
        assert distances.shape == ids.shape == (len(full), k)
        assert ids.dtype == np.int64
        is_row = np.arange(k) < np.isfinite(full).sum(axis=1, keepdims=True)
        assert_array_equal(ids >= 0, is_row)
        assert_array_equal(distances[~is_row], np.inf)
        order = np.lexsort((np.where(is_row, places, len(self.items)), distances))
        assert (order == np.arange(k)).all(), "not by (distance, row number)"
        ordered = np.sort(ids, axis=1)
        assert ((np.diff(ordered, axis=1) > 0) | (ordered[:, 1:] < 0)).all(), "id returned twice"
        true = np.take_along_axis(full, places, axis=1)
        assert np.isfinite(true[is_row]).all(), "a row that is not allowed"
        if not estimates:
            assert_allclose(distances[is_row], true[is_row], rtol=1e-4, atol=1e-5)
        kth = np.partition(full, k - 1, axis=1)[:, k - 1, None]
        return (true <= kth + 1e-6 * (1 + np.abs(kth)))[is_row].mean() if is_row.any() else 1.0

    def check_radius(self, Q, radius, **wanted):
        distances, ids = self.index.radius_neighbors(Q, radius, sort_results=True, **wanted)
        full = self.distances(Q, **wanted)
        assert len(ids) == len(full)
        for true, near, found in zip(full, distances, ids, strict=True):
            places = self.places(found)
            assert_allclose(near, true[places], rtol=1e-4, atol=1e-5)
            assert (np.lexsort((places, near)) == np.arange(len(near))).all()
            assert len(set(places)) == len(places)
            assert set(np.flatnonzero(true <= radius - 1e-4)) <= set(places)
            assert (near <= radius + 1e-4).all()
