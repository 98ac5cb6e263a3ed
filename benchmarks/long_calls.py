"""The calls that interrupts.py stops, each with the answers that must then be as they were."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpuknn as g
from subjects import DEFAULTS, SEARCHERS, Answers, answers, host, keys, make_job, make_rows

WIDTH = 128
BUILDS = 5
"""A build runs this many times longer than other calls, to reach its later stages."""


class Trial(NamedTuple):
    call: Callable[[], object]
    state: Callable[[], Answers]
    patience: int = 1


Trials = Iterator[tuple[str, Callable[[], Trial]]]
"""Each name, with what prepares its call."""


class LongCalls:
    """Whole jobs, and indexes that are not at their defaults, take a quarter of the rows."""

    def __init__(self, xp: Any, n_rows: int, folder: Path) -> None:
        self.xp, self.folder, self.rows = xp, folder, make_rows(n_rows, WIDTH)
        self.X, self.queries = xp.asarray(self.rows), make_rows(100, WIDTH, seed=1)
        self.quarter, self.few = self.X[: n_rows // 4], self.X[: n_rows // 20]
        self.tiny, self.y = self.X[-1000:], np.arange(n_rows) % 10
        self.index = cache(lambda name: SEARCHERS[name].fitted(self.rows[: len(self.few)], xp))

    def method(self, model: Any, name: str, *arguments: Any, **keywords: Any) -> Trial:
        call = partial(getattr(model, name), *arguments, **keywords)
        return Trial(call, partial(answers, model, self.queries))

    def refit(self, model: Any, X: Any, **params: Any) -> Trial:
        return self.method(model.fit(self.tiny).set_params(**params), "fit", X)

    def function(self, function: Callable[..., Any], X: Any, Y: Any, **keywords: Any) -> Trial:
        small = partial(function, X[:200], Y[:200], **keywords)
        return Trial(partial(function, X, Y, **keywords), lambda: {"result": host(small())})

    def exact(self, **params: Any) -> Any:
        return g.NearestNeighbors(**params).fit(self.X)

    def clusters(self) -> Trials:
        X, refit = self.X, self.refit
        fits: dict[str, dict[str, Any]] = {
            "seeding": {"n_clusters": len(X) // 200},
            "Lloyd": {"n_clusters": len(X) // 1000, "init": "random", "tol": 0},
            "balanced": {"n_clusters": len(X) // 1000, "balanced": True, "n_init": 10},
        }
        for name, params in fits.items():
            yield f"KMeans.fit, {name}", partial(refit, g.KMeans(), X, **params)
        yield "MiniBatchKMeans.fit", partial(refit, g.MiniBatchKMeans(), X, max_no_improvement=None)
        model = g.KMeans(len(X) // 50)
        model.cluster_centers_ = X[: len(X) // 50]
        yield "KMeans.predict", partial(self.method, model, "predict", X)

    def searches(self) -> Trials:
        X, method, exact = self.X, self.method, self.exact
        yield "NearestNeighbors.fit", partial(self.refit, g.NearestNeighbors(), X)
        yield "kneighbors", lambda: method(exact(), "kneighbors", X)
        yield "kneighbors, manhattan", lambda: method(exact(p=1), "kneighbors", X)
        yield "kneighbors, filtered", lambda: method(exact(), "kneighbors", X, filter=self.y < 5)
        yield "kneighbors, all rows", lambda: method(exact(), "kneighbors")
        yield "radius_neighbors", lambda: method(exact(), "radius_neighbors", X, 1.0)
        classifier = g.KNeighborsClassifier
        yield "classifier predict", lambda: method(classifier().fit(X, self.y), "predict", X)
        yield "argmin", partial(self.function, g.pairwise_distances_argmin, X, X)
        pairwise = partial(self.function, g.pairwise_distances, metric="canberra")
        yield "pairwise, canberra", partial(pairwise, X[:1000], self.few)

    def job(self, name: str) -> Trial:
        X = self.xp.asarray(self.rows[: len(self.quarter), :16].copy())
        if name != "HDBSCAN":
            X = self.quarter
        model = make_job(name, X.shape[1]).fit(X[:1000])
        return self.method(model, "fit", X)._replace(patience=BUILDS)

    def jobs(self) -> Trials:
        yield "LocalOutlierFactor.fit", partial(self.job, "LocalOutlierFactor")
        if self.xp is np:  # scikit-learn does the rest, and stops when it will.
            return
        for name in "DBSCAN", "HDBSCAN":
            yield f"{name}.fit", partial(self.job, name)
        labels = self.y[: len(self.quarter)]
        yield "silhouettes", partial(self.function, g.silhouette_samples, self.quarter, labels)

    def build(self, name: str, method: str) -> Trial:
        """A fit on other rows, or an update that replaces every row and adds as many."""
        count = len(self.quarter) if method == "fit" else 2 * len(self.few)
        if method == "fit" and name in DEFAULTS:
            rows, chosen = self.X, {}
        else:
            rows, chosen = (
                SEARCHERS[name].given(self.rows[-count:], self.xp),
                keys(np.arange(count)),
            )
        trial = self.method(copy.copy(self.index(name)), method, rows, **chosen)
        return trial._replace(patience=BUILDS)

    def use(self, name: str, method: str, *arguments: Any, **keywords: Any) -> Trial:
        return self.method(copy.copy(self.index(name)), method, *arguments, **keywords)

    def indexes(self) -> Trials:
        for name, searcher in SEARCHERS.items():
            if name not in ("NearestNeighbors", "IVFFlat float16", "CAGRA persistent"):
                yield f"{name}.fit", partial(self.build, name, "fit")
                yield f"{name}.add", partial(self.build, name, "add")
            if name in DEFAULTS and not searcher.is_exact:
                yield f"{name}.kneighbors", partial(self.use, name, "kneighbors", self.quarter, 100)
        half, labels = keys(np.arange(0, len(self.few), 2))["ids"], self.y[: len(self.quarter)]
        seen = keys(np.arange(20 * len(self.quarter)).reshape(-1, 20) % len(self.few))["ids"]
        for name in "RaBitQ codes source", "CAGRAIndex":
            yield f"{name}.remove", partial(self.use, name, "remove", half)
            search = partial(self.use, name, "kneighbors", self.quarter)
            yield f"{name}, labels", partial(search, labels=labels)
            yield f"{name}, exclude", partial(search, exclude=seen)
        yield "IVFPQIndex.tune", partial(self.use, "IVFPQIndex", "tune", self.few[:10_000], 0.99)
        yield "CAGRAIndex.fit_transform", partial(self.use, "CAGRAIndex", "fit_transform", self.few)

    @cached_property
    def large(self) -> Any:
        return g.NearestNeighbors().fit(self.X[:1_000_000])

    def saving(self) -> Trial:
        """The file that was there must stay, with no other beside it."""
        g.NearestNeighbors().fit(self.tiny).save(path := self.folder / "model")

        def state() -> Answers:
            files = np.array(sorted(file.name for file in self.folder.iterdir()))
            return answers(g.load(path), self.queries) | {"files": files}

        return Trial(partial(self.large.save, path), state)

    def loading(self) -> Trial:
        self.large.save(path := self.folder / "model")
        return Trial(partial(g.load, path), lambda: {"size": np.array(path.stat().st_size)})

    def __iter__(self) -> Trials:
        for group in self.clusters, self.searches, self.jobs, self.indexes:
            yield from group()
        yield "save", self.saving
        yield "load", self.loading
