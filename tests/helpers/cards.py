"""Cards that need not be present."""

from types import SimpleNamespace
from unittest import mock

import pytest

from gpuknn._core.device.card import Card
from gpuknn._core.device.gpu import runtime

KIB = 1024
CARDS = {
    "sm_75": Card("T4", (7, 5), 40, 64 * KIB, False),
    "sm_80": Card("A100", (8, 0), 108, 163 * KIB, False),
    "sm_86": Card("RTX 3090", (8, 6), 82, 99 * KIB, False),
    "sm_89": Card("L40S", (8, 9), 142, 99 * KIB, False),
    "sm_90": Card("H100", (9, 0), 132, 227 * KIB, True),
    "sm_90 from PTX": Card("H100", (9, 0), 132, 227 * KIB, False),
    "sm_100": Card("B200", (10, 0), 148, 227 * KIB, False),
    "sm_120": Card("RTX 5090", (12, 0), 170, 99 * KIB, False),
    "sm_121": Card("GB10", (12, 1), 48, 99 * KIB, False),
}
H100 = CARDS["sm_90"]
WORKSPACE = 400 << 20


def plan_for(card):
    """Have the GPU describe itself as ``card``, as far as it can. Returns what undoes that."""
    describe = runtime.current_card

    def current_card(native):
        real = describe(native)
        return card._replace(
            multiprocessors=min(card.multiprocessors, real.multiprocessors),
            shared_memory=min(card.shared_memory, real.shared_memory),
            wgmma=card.wgmma and real.wgmma,
        )

    patch = mock.patch.object(runtime, "current_card", current_card)
    patch.start()
    runtime._runtime.cache_clear()  # The fixtures have looked for a GPU already.
    return patch.stop


def sized_plan(module, shape, card, overrides, budget):
    """The plan that a subject's GPU code follows, and the bytes that the extension asks for."""
    try:
        stand_in = SimpleNamespace(native=runtime.import_native(), card=card)
    except runtime.UnusableGpuError as error:
        pytest.skip(str(error))
    return module._sized_plan.__wrapped__(stand_in, shape, overrides, budget)
