"""Embeddings as people hold them give the result of the clean array."""

import sys

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.feature_extraction.text import TfidfTransformer

import gpuknn
from gpuknn import IVFFlatIndex, KMeans, MiniBatchKMeans, NearestNeighbors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def arrow(rows, kind=pa.list_):
    """Sliced out of a longer array, whose other vectors are bad."""
    element = pa.from_numpy_dtype(rows[0].dtype)
    return pa.array([None, rows[0][:1], *rows, None], kind(element))[2:-1]


def chunked(rows):
    column = arrow(rows)
    return pa.chunked_array([column[:3], column[:0], column[3:]])


def fixed(rows):
    kind = pa.list_(pa.from_numpy_dtype(rows[0].dtype), len(rows[0]))
    return pa.array([None, *rows], kind)[1:]


def tensors(rows):
    storage = fixed(rows)
    kind = pa.fixed_shape_tensor(storage.type.value_type, [len(rows[0])])
    return pa.ExtensionArray.from_storage(kind, storage)


def series(rows):
    return pd.Series(list(rows), index=range(100, 100 + len(rows)), name="emb")


def dataset(rows):
    """In another order than it is stored in."""
    column = arrow(rows[::-1])
    nested = pa.StructArray.from_arrays([column], ["emb"])
    table = pa.table({"id": range(len(rows)), "emb": column, "meta": nested})
    return datasets.Dataset(table, fingerprint="rows").select(range(len(rows))[::-1])


FIXED = {
    "arrow fixed": fixed,
    "arrow tensors": tensors,
    "pandas tensors": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(tensors(rows))),
    "polars array": lambda rows: pl.Series(fixed(rows)),
}
FORMS = FIXED | {
    "list": list,
    "object array": lambda rows: series(rows).to_numpy(),
    "pandas": series,
    "pandas frame": lambda rows: series(rows).to_frame(),
    "pandas arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(chunked(rows))),
    "pandas arrow frame": lambda rows: pa.table({"emb": arrow(rows)}).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "arrow": arrow,
    "arrow large": lambda rows: arrow(rows, pa.large_list),
    "arrow chunked": chunked,
    "arrow table": lambda rows: pa.table({"emb": chunked(rows)}),
    "arrow batch": lambda rows: pa.record_batch({"emb": arrow(rows)}),
    "polars list": lambda rows: pl.from_arrow(chunked(rows), rechunk=False),
    "polars frame": lambda rows: pl.DataFrame({"emb": arrow(rows)}),
    "datasets": lambda rows: dataset(rows)["emb"],
    "datasets nested": lambda rows: dataset(rows)["meta"]["emb"],
    "datasets whole": lambda rows: dataset(rows).select_columns("emb"),
    "datasets numpy": lambda rows: dataset(rows).with_format("numpy")["emb"],
    "datasets arrow": lambda rows: dataset(rows).with_format("arrow")["emb"],
    "datasets pandas": lambda rows: dataset(rows).with_format("pandas")["emb"],
    "datasets polars": lambda rows: dataset(rows).with_format("polars")["emb"],
}
TABLES = {
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "nullable": lambda frame: frame.astype("Float32"),
    "pandas arrow": lambda frame: frame.astype("float32[pyarrow]"),
}


@pytest.fixture
def X(rng):
    return rng.normal(size=(40, 4)).astype(np.float32)


@pytest.fixture
def tfidf(rng):
    return TfidfTransformer().fit_transform(rng.poisson(0.5, size=(40, 12)))


def assert_same(found, expected):
    if not isinstance(expected, tuple):
        found, expected = [found], [expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_column_is_its_matrix(X, form, dtype):
    X = (abs(X) * 20).astype(dtype)
    column, clean = form(X), NearestNeighbors().fit(X)
    model = NearestNeighbors().fit(column)
    assert model.n_features_in_ == 4
    assert not hasattr(model, "feature_names_in_")
    assert model.memory_usage() == clean.memory_usage()
    assert_same(model.kneighbors(column), clean.kneighbors(X))


def test_columns_of_python_lists_parquet_and_transforms(X, tmp_path):
    expected = gpuknn.pairwise_distances(X.astype(float))
    assert_same(gpuknn.pairwise_distances(pd.Series(X.tolist())), expected)
    doubled = dataset(X).with_transform(lambda batch: {"emb": 2 * np.array(batch["emb"])})
    assert_same(gpuknn.pairwise_distances(doubled["emb"]), 2 * expected)
    series(X).to_frame().to_parquet(tmp_path / "rows.parquet")
    column = pd.read_parquet(tmp_path / "rows.parquet")["emb"]
    assert_same(gpuknn.pairwise_distances(column), gpuknn.pairwise_distances(X))


LABELS = np.arange(40) % 3
CALLS = {
    "add": lambda X: NearestNeighbors().fit(X).add(X).kneighbors(X),
    "hamming": lambda X: NearestNeighbors(metric="hamming").fit(X).add(X).kneighbors(X),
    "radius": lambda X: NearestNeighbors().fit(X).radius_neighbors_graph(X).toarray(),
    "delegated": lambda X: (
        NearestNeighbors(metric="seuclidean", metric_params={"V": np.ones(4)}).fit(X).kneighbors(X)
    ),
    "index": lambda X: IVFFlatIndex(random_state=0).fit(X).add(X).tune(X).kneighbors(X),
    "classifier": lambda X: gpuknn.KNeighborsClassifier().fit(X, LABELS).predict_proba(X),
    "regressor": lambda X: gpuknn.KNeighborsRegressor().fit(X, LABELS).predict(X),
    "transformer": lambda X: gpuknn.KNeighborsTransformer().fit_transform(X).toarray(),
    "radius votes": lambda X: gpuknn.RadiusNeighborsRegressor().fit(X, LABELS).predict(X),
    "graph": lambda X: gpuknn.kneighbors_graph(X, 3, include_self=True).toarray(),
    "outliers": lambda X: gpuknn.LocalOutlierFactor(novelty=True).fit(X).score_samples(X),
    "dbscan": lambda X: gpuknn.DBSCAN(1, min_samples=2).fit(X).core_sample_indices_,
    "hdbscan": lambda X: gpuknn.HDBSCAN(3).fit(X).probabilities_,
    "silhouettes": lambda X: gpuknn.silhouette_samples(X, LABELS),
    "k-means": lambda X: KMeans(3, random_state=0).fit_transform(X),
    "start": lambda X: KMeans(40, init=X).fit_predict(X),
    "batches": lambda X: (
        MiniBatchKMeans(3, random_state=0).partial_fit(X).partial_fit(X).predict(X)
    ),
    "seeding": lambda X: gpuknn.kmeans_plusplus(X, 3, random_state=0),
    "distances": gpuknn.pairwise_distances,
    "delegated distances": lambda X: gpuknn.pairwise_distances(X, metric="mahalanobis"),
    "argmin": lambda X: gpuknn.pairwise_distances_argmin_min(X, X),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_takes_columns(X, call):
    expected = call(X)
    for name in ("pandas frame", "object array", "polars array", "arrow chunked", "datasets"):
        assert_same(call(FORMS[name](X)), expected)


@pytest.mark.parametrize("name", FORMS)
def test_a_bad_vector_is_named(X, name):
    faults = [(None, r"a null.* in row 7\."), (X[7] * np.nan, r"NaN.* in row 7 of X")]
    if name not in FIXED:
        faults.append((X[7, :3], "3 in row 7, where the usual length is 4"))
    model = NearestNeighbors().fit(X)
    for vector, message in faults:
        column = FORMS[name]([*X[:7], vector, *X[8:]])
        for call in (model.fit, model.add, model.kneighbors, KMeans(2).fit):
            with pytest.raises(ValueError, match=message):
                call(column)
    assert model.n_samples_fit_ == len(X)


@pytest.mark.parametrize("form", [list, pd.Series, pa.array, pl.Series])
@pytest.mark.parametrize("one", [1, 1.0])
def test_null_elements_and_an_odd_first_row(form, one):
    with pytest.raises(ValueError, match=r"NaN.* in row 1 of X"):
        NearestNeighbors().fit(form([[one, one], [one, None], [one, one]]))
    with pytest.raises(ValueError, match=r"Input Y .* 1 in row 0, where the usual length is 2"):
        gpuknn.pairwise_distances([[1, 1]], form([[one], [one, one], [one, one]]))


@pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in ("start", "delegated distances", "hdbscan")]
)
def test_every_call_names_the_row_of_an_array(X, name):
    X[7, 2] = np.inf
    with pytest.raises(ValueError, match=r"infinity.* in row 7 of X"):
        CALLS[name](X)


def test_vectors_among_other_columns_are_pointed_out(X):
    table = pa.table({"id": range(len(X)), "emb": arrow(X)})
    for given in (table, table.to_pandas(), pl.from_arrow(table), dataset(X)):
        with pytest.raises(ValueError, match=r"Pass it alone, as X\['emb'\]"):
            KMeans(2).fit(given)


def test_a_function_may_measure_ragged_rows():
    column = pd.Series([[1], [1, 2, 3]])
    found = gpuknn.pairwise_distances(column, metric=lambda a, b: abs(len(a) - len(b)))
    assert_array_equal(found, [[0, 2], [2, 0]])


@pytest.mark.parametrize("form", TABLES.values(), ids=TABLES)
def test_a_table_of_features_keeps_its_type_and_names(X, form):
    table = form(pd.DataFrame(X, columns=list("abcd")))
    model = NearestNeighbors().fit(table)
    assert_array_equal(model.feature_names_in_, list("abcd"))
    assert_same(model.kneighbors(table), NearestNeighbors().fit(X).kneighbors(X))
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN.* in row 7 of X"):
        model.kneighbors(form(pd.DataFrame(X, columns=list("abcd"))))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CALLS
        if name not in ("add", "hamming", "index", "start") and "delegated" not in name
    ],
)
def test_a_sparse_frame_is_its_matrix(tfidf, name):
    frame = pd.DataFrame.sparse.from_spmatrix(tfidf, columns=list("abcdefghijkl"))
    assert_same(CALLS[name](frame), CALLS[name](tfidf))


def test_sparse_frames_keep_their_names_and_fill_values(tfidf):
    rows = pd.DataFrame(tfidf.toarray(), columns=list("abcdefghijkl"))
    frame = rows.astype(pd.SparseDtype(float, 0))
    for model in (NearestNeighbors(), KMeans(2), KMeans(2, metric="cosine")):
        assert_array_equal(model.fit(frame).feature_names_in_, rows.columns)
    model = NearestNeighbors().fit(rows)
    assert_same(model.kneighbors(frame), model.kneighbors(rows))
    with pytest.raises(ValueError, match="feature names should match"):
        model.kneighbors(frame.iloc[:, ::-1])
    filled = (rows + 1).astype(pd.SparseDtype(float, 1))
    assert_same(model.kneighbors(filled), model.kneighbors(rows + 1))


def test_sparse_multilabel_targets(X, rng):
    y = rng.integers(2, size=(len(X), 3))
    model = gpuknn.KNeighborsClassifier().fit(X, sparse.csr_matrix(y))
    reference = neighbors.KNeighborsClassifier().fit(X, y)
    assert_array_equal(model.predict(X), reference.predict(X))
    assert model.score(X, sparse.csr_matrix(y)) == reference.score(X, y)


SPHERICAL = {"n_clusters": 3, "metric": "cosine", "random_state": 0}


@pytest.mark.parametrize(
    "call",
    [
        lambda X: KMeans(**SPHERICAL).fit_transform(X),
        lambda X: KMeans(**SPHERICAL, balanced=True).fit_predict(X),
        lambda X: MiniBatchKMeans(**SPHERICAL).fit(X).predict(X),
        lambda X: MiniBatchKMeans(**SPHERICAL).partial_fit(X).partial_fit(X).cluster_centers_,
        lambda X: gpuknn.kmeans_plusplus(X, **SPHERICAL),
        lambda X: NearestNeighbors(metric="inner_product").fit(X).add(X).kneighbors(X),
        lambda X: gpuknn.pairwise_distances(X, metric="inner_product"),
        lambda X: gpuknn.pairwise_distances_argmin_min(X, X[:9], metric="inner_product"),
    ],
)
def test_tfidf_rows_by_angle_and_product(tfidf, call, monkeypatch):
    assert_same(call(tfidf), call(tfidf.toarray()))
    monkeypatch.setattr("gpuknn._core.rows.ownership.fits_on_host", lambda size: False)
    with pytest.raises(MemoryError, match="the sparse rows, made dense"):
        call(tfidf)


@pytest.mark.parametrize(
    "model", [NearestNeighbors(), NearestNeighbors(metric="hamming"), IVFFlatIndex()], ids=repr
)
def test_adding_nothing_and_removing_a_set(X, model):
    before = model.fit(X).kneighbors(X)
    empty = (
        [],
        X[:0],
        series(X)[:0],
        series(X).to_frame()[:0],
        arrow(X)[:0],
        pl.Series(arrow(X))[:0],
    )
    for nothing in (*empty, dataset(X).select([])["emb"]):
        assert model.add(nothing) is model
    assert_same(model.kneighbors(X), before)
    model.remove(set()).remove({3, 17})
    assert (model.n_samples_fit_, model.n_samples_live_) == (40, 38)
    assert not np.isin(model.kneighbors(X)[1], [3, 17]).any()


@pytest.mark.parametrize("form", [pa.array, pl.Series])
def test_matrices_are_no_vectors(form):
    with pytest.raises(ValueError, match="must hold vectors of numbers"):
        NearestNeighbors().fit(form([[[1.0]], [[2.0]]]))


@pytest.mark.parametrize("form", [pa.table, pl.DataFrame])
def test_a_table_s_long_integers_are_not_rounded(form):
    with pytest.raises(ValueError, match="which float64 would round"):
        NearestNeighbors().fit(form({"id": [1, 2**60 + 1], "size": [0.5, 1.0]}))


def test_only_the_input_s_own_library_is_needed(X, monkeypatch):
    column, listed, expected = pl.Series(arrow(X)), series(X), gpuknn.pairwise_distances(X)
    for name in ("pyarrow", "pyarrow.compute", "datasets"):
        monkeypatch.setitem(sys.modules, name, None)
    for given in (column, listed):
        assert_same(gpuknn.pairwise_distances(given), expected)
