"""Every launch that is planned for a card must fit that card, with the code that it would load.

``GPUKNN_ALL_CASES=1`` draws many more shapes.
"""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers.cards import CARDS, KIB
from tests.launches.compiled import Kernel, read_kernels
from tests.launches.dry_run import DryRun, Launch, built_objects, link
from tests.launches.workloads import WORKLOADS

DRAWS = 400 if os.environ.get("GPUKNN_ALL_CASES") else 20
# From "Technical Specifications per Compute Capability" in the CUDA C++ Programming Guide. They are
# the same from 7.5 to 12.1, but for a block's shared memory, which is in CARDS.
MAX_BLOCKS, MAX_THREADS, MAX_REGISTERS, MAX_CLUSTER, MAX_STATIC = 2**31 - 1, 1024, 255, 8, 48 * KIB
REGISTERS_OF_A_QUARTER = 16_384
"""A multiprocessor deals a block's warps out to four of these, in units of 256."""


def excesses(launch, kernel, card):
    """The limits that a launch goes beyond."""
    warps, registers_of_a_warp = -(-launch.threads // 32), -(-kernel.registers // 8) * 256
    holds = {
        "grid": 1 <= launch.blocks <= MAX_BLOCKS,
        "block": 1 <= launch.threads <= (kernel.max_threads or MAX_THREADS) <= MAX_THREADS,
        "registers": kernel.registers <= MAX_REGISTERS
        and -(-warps // 4) * registers_of_a_warp <= REGISTERS_OF_A_QUARTER,
        "shared memory": kernel.shared <= MAX_STATIC
        and kernel.shared + launch.shared <= card.shared_memory,
        "cluster": launch.cluster <= (MAX_CLUSTER if card.wgmma else 1)
        and launch.blocks % launch.cluster == 0,
        "Hopper's loop": card.wgmma or "sm90" not in launch.kernel,
    }
    return [limit for limit, is_kept in holds.items() if not is_kept]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not (objects := built_objects()):
        pytest.skip("the kernels were not compiled in this clone")
    return link(objects, tmp_path_factory.mktemp("dry"))


@pytest.fixture(scope="module")
def dry_run(library):
    return DryRun(library)


@pytest.fixture(scope="module")
def compiled(library):
    folders = [
        *(str(Path(entry, "nvidia", "cu13", "bin")) for entry in sys.path),
        *os.get_exec_path(),
    ]
    if not (cuobjdump := shutil.which("cuobjdump", path=os.pathsep.join(folders))):
        pytest.skip("cuobjdump, of the test extra, is not installed")
    compiled = read_kernels(cuobjdump, library, library.parent)
    if any("merged" in Path(path).parts for path in built_objects()):
        # Under GPUKNN_CHECK_BUILD, a kernel is charged for other kernels' static shared memory.
        for kernels in compiled.values():
            kernels.update({name: kernel._replace(shared=0) for name, kernel in kernels.items()})
    return compiled


def kernels_of(card, compiled):
    """A card loads the latest machine code of its major version that is not newer than itself."""
    major, minor = card.capability
    return next(
        (compiled[n] for n in range(10 * major + minor, 10 * major - 1, -1) if n in compiled), None
    )


@pytest.mark.filterwarnings("ignore:invalid value")  # What the host reads back means nothing.
def test_planned_launches_fit_their_cards(dry_run, compiled):
    """One test, so that one process links the library and reads it."""
    faults, checked = [], set()
    for name, card in CARDS.items():
        if "PTX" in name or not (kernels := kernels_of(card, compiled)):
            continue
        backend, launched = dry_run.backend(card), set()
        for workload in WORKLOADS:
            for draw in range(DRAWS):
                for shape in workload(backend, random.Random(f"{name} {draw}")):
                    for launch in dry_run.take_launches():
                        launched.add(launch.kernel)
                        if limits := excesses(launch, kernel := kernels[launch.kernel], card):
                            faults.append(f"{name}: {limits}: {launch}, {kernel}, for {shape}")
        # The others have a block that no plan changes: their bound, or at most 256 threads.
        for symbol in kernels.keys() - launched:
            kernel = kernels[symbol]
            launch = Launch(symbol, 1, kernel.max_threads or 256, 0, 1)
            if "sm90" not in symbol and (limits := excesses(launch, kernel, card)):
                faults.append(f"{name}: {limits}: {launch}, {kernel}")
        print(f"{name}: {len(launched)} of {len(kernels)} kernels were launched")
        assert len(launched) > len(kernels) / 3
        checked.add(id(kernels))
    assert not faults, "\n".join(faults[:10])
    assert len(checked) == len(compiled), "CARDS has no card for a compiled architecture"


@pytest.mark.parametrize(
    "launch, kernel, limit",
    [
        ({"shared": 64 * KIB - 127}, {"shared": 128}, "shared memory"),
        ({"threads": 288}, {"registers": 169}, "registers"),
        ({"threads": 512}, {"max_threads": 256}, "block"),
        ({"blocks": 2**31}, {}, "grid"),
        ({"cluster": 2}, {}, "cluster"),
        ({"kernel": "sm90::tile_loop"}, {}, "Hopper's loop"),
    ],
)
def test_an_excess_is_seen(launch, kernel, limit):
    fitting, light, t4 = Launch("k", 2, 256, 0, 1), Kernel(32, 0, None), CARDS["sm_75"]
    assert excesses(fitting, light, t4) == []
    assert excesses(fitting._replace(**launch), light._replace(**kernel), t4) == [limit]
