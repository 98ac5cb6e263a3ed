"""How much more of the host's memory this process may fill."""

from __future__ import annotations

import re
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int | None:
    """Return the less of what Linux and a container's limit leave, or None on other systems."""
    free = _number_in(_MEMINFO, r"MemAvailable:\s*(\d+) kB")
    if free is None:
        return None
    limit = _number_in(_CGROUP / "memory.max", r"(\d+)")
    if limit is None:
        return free * 1024
    used = _number_in(_CGROUP / "memory.stat", r"anon (\d+)") or 0  # Cached files make way.
    return min(free * 1024, max(0, limit - used))


def _number_in(path: Path, pattern: str) -> int | None:
    try:
        match = re.search(f"^{pattern}", path.read_text(encoding="ascii"), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None
