"""The CPU's graph once more, in steps that keep two threads busy."""

from collections.abc import Sequence

import numpy as np

from edgesod.bundle import CPU_STEPS
from edgesod.compiler.split import split
from edgesod.data.images import Floats
from edgesod.graph import serialise
from edgesod.runtime.stepped import SteppedBackend, pack_steps
from edgesod.steps.targets import Lowered

#: In probability. A float sum in another order stays within this, and an integer that rounds otherwise does not.
TOLERANCE = 1e-5


def steps_file(cpu: Lowered, batches: Sequence[Floats]) -> dict[str, bytes]:
    """The bundle's file, if steps pay. The verdict is the whole graph's, so they must give its maps."""
    if not (steps := split(cpu.judged)):
        return {}
    content = pack_steps([list(map(serialise, step)) for step in steps])
    whole, stepped = cpu.backend(), SteppedBackend(content, threads=2)
    same = all(np.allclose(stepped(batch), whole(batch), rtol=0, atol=TOLERANCE) for batch in batches)
    return {CPU_STEPS: content} if same else {}
