"""Makes sure that the entries of an observation that qiln cannot read never change."""

import copy
from typing import Any

from gymnasium.utils.env_checker import data_equivalence

from qiln.envs.codec import value_at
from qiln.envs.entries import changing_entry_error
from qiln.types import Spec


class Watcher:
    """Compares the entries that `spec` leaves out with those of the `first` observation."""

    def __init__(self, spec: Spec, first: Any) -> None:
        self._readable = [leaf.path for leaf in spec.observations]
        self._first = {path: copy.deepcopy(value_at(first, path)) for path in spec.left_out}

    def see(self, observation: Any) -> None:
        for path, first in self._first.items():
            if not data_equivalence(first, value_at(observation, path), exact=True):
                raise changing_entry_error(path, self._readable)
