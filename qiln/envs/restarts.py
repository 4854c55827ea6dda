"""When training restarts a task that never ends.

Exploration can drift to states that a good policy never meets, and stay there. A restart brings it
back. Most episodes are short, and ever longer ones come between them, so the long run is seen too.
"""

from typing import Any

AUTO_RESTART_STEPS = 25


def relative_length(episode: Any) -> Any:
    """How many times `--restart_steps` an environment's `episode` lasts, counted from 0.

    This is the sequence of Luby, Sinclair and Zuckerman (1993): 1, 1, 2, 1, 1, 2, 4, 1, and so on.
    It has no branches, so it takes integers and arrays of int32 alike.
    """
    position = episode + 1
    for power in range(30, 0, -1):
        # The first `block` terms come again, and are followed by a term twice as large as any.
        block = 2**power - 1
        position -= block * ((position > block) & (position <= 2 * block))
    return (position + 1) // 2
