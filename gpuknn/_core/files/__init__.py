"""Saving estimators to files that hold no code. doc/files.md describes the format.

The estimators inherit from here and `models` lists them, so that is imported only when it is used.
"""

from __future__ import annotations

import os
from typing import Any, TypeAlias

from ..base.threads import AtomicMixin

StrPath: TypeAlias = str | os.PathLike[str]


class SaveMixin(AtomicMixin):
    """Gives an estimator `save`, which sees it whole while other threads update it."""

    def save(self, path: StrPath) -> None:
        """Write the fitted estimator to one file, which `gpuknn.load` opens on any machine.

        The file holds the parameters, the fitted state and checksums, and no code. It takes the
        place of an older file only once it is complete, so a failure leaves that one whole.

        Parameters
        ----------
        path : str or path-like
            The file's name, which is used as it is. Its folder must exist.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or needs code to be restored: it is of a subclass, or a
            parameter is a function. Those can be pickled.
        OSError
            If the file cannot be written.
        """
        from . import models

        models.save(self, os.fsdecode(path))


def load(path: StrPath, *, device: str | None = None) -> Any:
    """Open a file that an estimator's ``save`` wrote.

    Nothing is rebuilt, no code from the file runs, and no GPU is touched: the model goes to its
    device at the first query. Its fitted arrays are NumPy's.

    Parameters
    ----------
    path : str or path-like
        The file.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default=None
        Replaces the estimator's ``device`` parameter. One that was made with ``"cuda"`` goes on
        insisting on a GPU, so give ``"auto"`` or ``"cpu"`` to use it on a machine without one.

    Returns
    -------
    estimator : object
        Fitted, and of the class that was saved.

    Raises
    ------
    ValueError
        If the file is truncated, corrupted, from a newer gpuknn, or not gpuknn's at all. The
        message says which.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import gpuknn
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.gpuknn")
    ...     gpuknn.NearestNeighbors(n_neighbors=1).fit([[0, 0], [3, 4]]).save(path)
    ...     model = gpuknn.load(path)
    >>> model.kneighbors([[3, 3]])
    (array([[1.]]), array([[1]]))
    """
    from . import models

    return models.load(os.fsdecode(path), device)
