"""The backend in NumPy: the fallback for users, and the reference for the GPU.

``distances`` defines the metrics that a matrix product can estimate, and ``direct`` the others.
``screens`` makes such estimates and bounds their error. ``search`` and ``radius`` use them to
discard rows, which they read through ``scans``, and the definitions to judge the rest; ``exact``
runs both on threads. ``matrix`` fills distance matrices from ``products`` or ``direct``, and
``parallel`` spreads the work over the cores. ``answers`` edits what a search finds, and ``votes``
predicts from it.

For k-means, ``labels`` finds each row's nearest centre, ``sums`` adds up the clusters, ``seeding``
keeps the costs of k-means++, and ``partition`` holds them together.

For inverted-file indexes, ``points`` projects rows, ``coder`` encodes them with ``codewords``, and
``lists`` searches them with the scores of ``estimates``.

For graph indexes, ``edges`` builds a graph and ``graph`` searches it. Their inner loops are the
only compiled code: ``_native``, which ``extension`` loads.
"""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
