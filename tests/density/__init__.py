"""DBSCAN, HDBSCAN and silhouettes."""
