"""k-means and sharded search on a Dask cluster."""
