"""The choices of the GPU's plans that the fixtures force, since small data would not reach them."""

import os

EMULATED = os.environ.get("GPUKNN_EMULATOR") == "1"

# Small data would not reach every kernel by itself, so these force the plan's choice.
GPU_ROUTES = {
    "cuda": {},
    "cuda-screen": {"search": "screen"},
    "cuda-int8": {"search": "screen", "operand": "int8"},
    "cuda-mma": {"search": "screen", "tile_loop": "mma"},
    "cuda-mma-64k": {"search": "screen", "tile_loop": "mma", "shared_memory": 65536},
    "cuda-direct": {"search": "direct"},
}
EMULATOR_ROUTES = {
    "emulator": {},
    "emulator-screen": {"search": "screen"},
    "emulator-direct": {"search": "direct"},
}
# The same for the kernels that find each row's nearest centre.
GPU_NEAREST_ROUTES = {
    "cuda": {},
    "cuda-nearest-direct": {"nearest": "direct"},
    "cuda-nearest-tensor": {"nearest": "tensor"},
    "cuda-nearest-mma-64k": {"nearest": "tensor", "tile_loop": "mma", "shared_memory": 65536},
    "cuda-nearest-int8": {"nearest": "tensor", "operand": "int8"},
    "cuda-nearest-unfused": {"nearest": "unfused"},
    "cuda-nearest-search": {"nearest": "search"},
}
EMULATOR_NEAREST_ROUTES = {
    "emulator": {},
    "emulator-nearest-direct": {"nearest": "direct"},
    "emulator-nearest-tensor": {"nearest": "tensor"},
    "emulator-nearest-unfused": {"nearest": "unfused"},
}
# The same for the kernels that scan the lists of an inverted-file index.
GPU_LIST_ROUTES = {
    "cuda-tables": {"lists": "tables"},
    "cuda-tiles": {"lists": "tiles", "keeps_sample": False},
    "cuda-tiles-kept": {"lists": "tiles", "keeps_sample": True},
    "cuda-tiles-mma-64k": {"lists": "tiles", "tile_loop": "mma", "shared_memory": 65536},
}
EMULATOR_LIST_ROUTES = {
    "emulator-tables": {"lists": "tables"},
    "emulator-tiles": {"lists": "tiles", "keeps_sample": False},
    "emulator-tiles-kept": {"lists": "tiles", "keeps_sample": True},
}


def nearest_routes(device):
    """A device's routes to the nearest centre, for a test that compares them on one input."""
    routes = EMULATOR_NEAREST_ROUTES if EMULATED else GPU_NEAREST_ROUTES
    return {"cpu": {}} if device == "cpu" else routes
