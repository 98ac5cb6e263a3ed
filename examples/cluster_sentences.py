"""Finds the topics among the one-line summaries of SciPy, NumPy and scikit-learn, and draws them.

This is a plain scikit-learn script. Run it as ``python -m gpuknn -v examples/cluster_sentences.py``
and gpuknn does its neighbour searches and its clustering. Install gpuknn's ``examples`` and
``semantic-search`` extras. The first run downloads a model of 90 MB.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
from collections.abc import Callable

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import HDBSCAN
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import normalize

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = {
    "numpy": "fft linalg ma polynomial.chebyshev polynomial.hermite random strings",
    "scipy": "integrate interpolate linalg ndimage optimize signal sparse sparse.csgraph "
    "sparse.linalg spatial.distance special stats",
    "sklearn": "datasets decomposition ensemble feature_selection linear_model model_selection "
    "preprocessing svm",
}


def read_summaries(size: int) -> list[str]:
    """Return at most `size` distinct first sentences of the modules' docstrings, shuffled."""
    summaries = set()
    for package, names in MODULES.items():
        for name in names.split():
            module = importlib.import_module(f"{package}.{name}")
            for member in filter(callable, map(vars(module).get, module.__all__)):
                paragraphs = (inspect.getdoc(member) or "").split("\n\n")[:2]
                prose = (text for text in paragraphs if " " in text.partition("(")[0].strip())
                summaries.add(" ".join(next(prose, "").split()).partition(". ")[0])
    return np.random.default_rng(0).permutation(sorted(summaries - {""}))[:size].tolist()


def name_topics(texts: list[str], labels: np.ndarray) -> list[str]:
    """Return the two words that mark each cluster out."""
    joined = [" ".join(np.array(texts)[labels == label]) for label in range(labels.max() + 1)]
    words = TfidfVectorizer(stop_words="english", token_pattern=r"\b[a-zA-Z]{3,}\b")
    weights = words.fit_transform(joined).toarray()
    return [" ".join(words.get_feature_names_out()[np.argsort(-row)[:2]]) for row in weights]


def draw(places: np.ndarray, labels: np.ndarray, topics: list[str], path: str) -> None:
    figure, axes = plt.subplots(figsize=(10, 8), layout="constrained")
    axes.scatter(*places[labels < 0].T, s=5, color="0.85")
    colours = [c for number, c in enumerate(plt.colormaps["tab20"].colors) if number // 2 != 7]
    by_size = np.argsort(-np.bincount(labels[labels >= 0]))
    for rank, label in enumerate(by_size):
        axes.scatter(*places[labels == label].T, s=9, color=colours[rank % len(colours)])
    figure.draw_without_rendering()
    taken = []
    for label in by_size:  # A name is left out if a larger topic's is in its way.
        centre = np.median(places[labels == label], axis=0)
        name = axes.annotate(topics[label], centre, (0, 9), textcoords="offset points", ha="center")
        name.set_bbox({"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1})
        name.set_visible(not (box := name.get_window_extent().padded(4)).count_overlaps(taken))
        taken += [box] * name.get_visible()
    axes.set_title(f"{len(labels):,} summaries in {len(topics)} topics; grey ones are in none")
    axes.axis("off")
    figure.savefig(path, dpi=100)
    plt.close(figure)


def demonstrate(embed: Callable[[list[str]], np.ndarray], size: int, path: str) -> None:
    texts = read_summaries(size)
    embeddings = embed(texts)
    # Density means little in hundreds of dimensions.
    X = normalize(PCA(30, random_state=0).fit_transform(embeddings))
    clusterer = HDBSCAN(min_cluster_size=max(5, len(X) // 200), min_samples=3, copy=True)
    labels = clusterer.fit_predict(X)
    topics, is_clustered = name_topics(texts, labels), labels >= 0
    silhouette = silhouette_score(X[is_clustered], labels[is_clustered])
    print(f"{len(topics)} topics hold {is_clustered.sum():,} of {len(X):,} summaries")
    print(f"their silhouette is {silhouette:.3f}")
    assert silhouette > 0

    scores = LocalOutlierFactor().fit(embeddings).negative_outlier_factor_
    print("least like their neighbours:", *(texts[i] for i in scores.argsort()[:3]), sep="\n  ")
    draw(TSNE(random_state=0).fit_transform(X), labels, topics, path)
    print(f"drew {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=5000, help="the most summaries to read")
    parser.add_argument("--output", default="sentences.png", help="the picture to write")
    options = parser.parse_args()

    from sentence_transformers import SentenceTransformer

    demonstrate(SentenceTransformer(MODEL).encode, options.size, options.output)


if __name__ == "__main__":
    main()
