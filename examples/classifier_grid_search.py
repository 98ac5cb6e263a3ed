"""Tunes a nearest-neighbour classifier of handwritten digits with scikit-learn's grid search.

The digits ship with scikit-learn. Only the import of the classifier is gpuknn's.
"""

from __future__ import annotations

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split

from gpuknn.neighbors import KNeighborsClassifier

GRID = {
    "n_neighbors": [1, 3, 9],
    "weights": ["uniform", "distance"],
    "metric": ["euclidean", "cosine"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1797, help="the most digits to use")
    size = parser.parse_args().size
    if size < 500:
        parser.error("--size must be at least 500")

    X, y = (part[:size] for part in load_digits(return_X_y=True))
    X_train, X_test, y_train, y_test = train_test_split(X.astype("float32"), y, random_state=0)
    search = GridSearchCV(KNeighborsClassifier(), GRID, cv=3).fit(X_train, y_train)

    best, accuracy = search.best_estimator_, search.score(X_test, y_test)
    print(f"best on {best.device_}: {search.best_params_}")
    print(f"cross-validated accuracy: {search.best_score_:.3f}")
    print(f"leave-one-out accuracy:   {best.score(None, y_train):.3f}")
    print(f"held-out accuracy:        {accuracy:.3f}")
    assert accuracy > 0.95


if __name__ == "__main__":
    main()
