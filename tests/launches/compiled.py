"""What each compiled kernel needs, read from the machine code in a shared library."""

import re
import struct
import subprocess
from collections import defaultdict
from typing import NamedTuple

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:\d+ SHARED:(\d+) .*CONSTANT\[0\]")
_SIZED, _MAX_THREADS = 4, 5  # an attribute's format, and EIATTR_MAX_THREADS
_RESERVED_BYTES = 1024
"""The driver's own shared memory. From sm_90 on, a kernel's figure counts it, and a limit not."""


class Kernel(NamedTuple):
    registers: int
    shared: int
    """Its static shared memory."""
    max_threads: int | None
    """Its launch bound."""


def read_kernels(cuobjdump, library, folder):
    """Return the kernels by architecture, as in 86, and mangled name. ``folder`` is scratch."""

    def dump(*options):
        command = [cuobjdump, *options, library]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout

    kernels, bounds = defaultdict(dict), defaultdict(dict)
    dump("--extract-elf", "all")
    for path in folder.glob("*.cubin"):
        bounds[int(re.search(r"sm_(\d+)", path.name)[1])].update(_launch_bounds(path.read_bytes()))
        path.unlink()
    for part in dump("--dump-resource-usage").split("arch = sm_")[1:]:
        architecture = int(re.match(r"\d+", part)[0])
        for name, registers, shared in _USAGE.findall(part):
            own = max(0, int(shared) - _RESERVED_BYTES * (architecture >= 90))
            kernels[architecture][name] = Kernel(
                int(registers), own, bounds[architecture].get(name)
            )
    return dict(kernels)


def _launch_bounds(cubin):
    """Yield them from each kernel's section of attributes. cuobjdump prints those too slowly."""
    table, count, names = struct.unpack_from("<40xQ12xHH", cubin)
    sections = list(struct.iter_unpack("<I20xQQ24x", cubin[table : table + 64 * count]))
    for name, at, size in sections:
        name += sections[names][1]
        name, end = cubin[name : cubin.index(0, name)].decode(), at + size
        while name.startswith(".nv.info.") and at < end:
            form, attribute, length = struct.unpack_from("<BBH", cubin, at)
            if attribute == _MAX_THREADS:
                yield name.removeprefix(".nv.info."), struct.unpack_from("<I", cubin, at + 4)[0]
            at += 4 + length * (form == _SIZED)
