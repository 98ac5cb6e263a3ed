"""Plots handwritten digits with scikit-learn's t-SNE, from the neighbours that CAGRA finds.

The digits ship with scikit-learn. The plot, which needs Matplotlib, goes to tsne.png.
"""

from __future__ import annotations

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline

from gpuknn.neighbors import CAGRAIndex, KNeighborsClassifier

PERPLEXITY = 15


def plot(points: np.ndarray, digits: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(7, 7), layout="tight")
    axes = figure.subplots()
    axes.scatter(*points.T, c=digits, cmap="tab10", s=8)
    for digit in range(10):
        axes.annotate(str(digit), np.median(points[digits == digit], axis=0), size=18)
    axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1797, help="the most digits to plot")
    size = parser.parse_args().size
    if size < 200:
        parser.error("--size must be at least 200")

    X, digits = (part[:size] for part in load_digits(return_X_y=True))
    pipeline = make_pipeline(
        CAGRAIndex(n_neighbors=3 * PERPLEXITY + 1, random_state=0),  # as many as t-SNE reads
        TSNE(
            perplexity=PERPLEXITY, metric="precomputed", init="random", max_iter=500, random_state=0
        ),
    )
    points = pipeline.fit_transform(X.astype(np.float32))
    plot(points, digits, "tsne.png")

    agreement = KNeighborsClassifier().fit(points, digits).score(None, digits)
    print(f"The graph has about {pipeline[0].recall_:.1%} of the true neighbours.")
    print(f"In tsne.png, {agreement:.1%} of the digits lie among their own kind.")
    assert agreement > 0.9


if __name__ == "__main__":
    main()
