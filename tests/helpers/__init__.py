"""What several test modules share: data, float64 references and checks."""

import pytest

pytest.register_assert_rewrite("tests.helpers.dask_cluster", "tests.helpers.oracle")
