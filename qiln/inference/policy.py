"""A trained policy, for use outside training."""

import contextlib
import copy
import functools
import os
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from qiln.drivers import compilation
from qiln.engine.actor import Actor, ActorState
from qiln.engine.q_function import QFunction, Variables
from qiln.envs import codec
from qiln.errors import UsageError
from qiln.inference.loading import StoredPolicy
from qiln.losses import policies
from qiln.types import Array, PyTree, TimeStep


class Policy:
    """Plays one episode at a time, greedily and without noise. Get one from `load_policy`."""

    def __init__(
        self, q: QFunction, variables: Variables, compiler_options: dict[str, Any] | None = None
    ) -> None:
        self._q, self._variables = q, jax.device_put(variables, jax.local_devices()[0])
        self._decide = jax.jit(functools.partial(decide, q), compiler_options=compiler_options)
        self._settings: dict[str, Any] = {}  # Its run's, which `init_from` inherits.
        self._initial_state = Actor(q).initial_state(1)
        self.reset()

    @property
    def params(self) -> PyTree:
        """The network's parameters. Running statistics and priors are not among them."""
        return self._variables.params["network"]

    def reset(self) -> None:
        """Starts an episode: clears the frame history and the recurrent state."""
        self._actor_state, self._is_first = self._initial_state, True

    def clone(self) -> Self:
        """Returns a policy with the same weights, and its own copy of the episode's state."""
        return copy.copy(self)

    def act(self, observation: Any, mask: Any = None, *, reward: float | None = None) -> Any:
        """Chooses an action, and advances the frame history and the recurrent state.

        Args:
            observation: One observation, as the environment gives it.
            mask: True for each allowed action. A policy trained with masks needs one, unless the
                observation holds it.
            reward: The reward that came with the observation, if trained with `core_sees_reward`.
        """
        spec, timestep = self._q.spec, self._timestep(observation, reward)
        if mask is None and spec.mask_source == "observation":
            with contextlib.suppress(LookupError):
                mask = codec.value_at(observation, (codec.MASK_KEY,))
        if mask is not None:
            mask = codec.encode_mask(spec, mask)
            if not all(x.any() for x in np.split(mask, np.cumsum(spec.action_sizes)[:-1])):
                raise UsageError("The mask allows no action. True means allowed.")
            timestep = timestep._replace(mask=mask[None])
        elif spec.mask_source:
            raise UsageError("This policy was trained with action masks. Call act(obs, mask=...).")
        _, action, self._actor_state = self._decide(self._variables, self._actor_state, timestep)
        self._is_first = False
        return codec.decode_action(spec, np.asarray(action)[0])

    def q_values(self, observation: Any, *, reward: float | None = None) -> np.ndarray:
        """Each action's expected value, in the environment's reward units. It changes no state.

        For an action of several branches, the branches' values are concatenated.
        """
        timestep = self._timestep(observation, reward)
        return np.ravel(np.array(self._decide(self._variables, self._actor_state, timestep)[0]))

    def _timestep(self, observation: Any, reward: float | None) -> TimeStep:
        if reward is None and self._q.settings.network.core_sees_reward and not self._is_first:
            raise UsageError("This policy was trained with --core_sees_reward. Pass reward=...")
        leaves = codec.encode_observation(self._q.spec, observation)
        for leaf in self._q.spec.observations:
            x, where = leaves[leaf.name].ravel(), codec.describe_path("observation", leaf.path)
            if not np.isfinite(x).all():
                raise UsageError(f"The {where} holds NaN or infinity.")
            if leaf.kind == "categorical" and (unknown := (x < leaf.low) | (x > leaf.high)).any():
                raise UsageError(f"The {where} holds {x[unknown][0]}, which is not in its space.")
        return TimeStep(
            {name: x[None] for name, x in leaves.items()},
            reward=np.array([reward or 0], np.float32),
            discount=None,
            first=np.array([self._is_first]),
            last=None,
        )


def decide(
    q: QFunction, variables: Variables, actor_state: ActorState, timestep: TimeStep
) -> tuple[Array, Array, ActorState]:
    """Returns values `[envs, sum(action_sizes)]`, actions `[envs, branches]` and the next state."""
    outputs, actor_state = Actor(q).forward(variables, actor_state, timestep)
    values = q.values(outputs)
    allowed = q.supported(outputs, q.allowed(timestep.mask, values.shape[:1]))
    action = policies.best_action(values, allowed)
    branches = [values[:, index, :size] for index, size in enumerate(q.spec.action_sizes)]
    unscaled = q.in_reward_units(jax.numpy.concatenate(branches, -1), variables)
    return unscaled, action, actor_state.after(action)


def load_policy(
    run_dir: str | os.PathLike[str],
    checkpoint: str | int = "latest",
    *,
    allow_imports: bool | None = None,
    **objects: Any,
) -> Policy:
    """Loads a run's policy. It reads no replay and builds no environment.

    Args:
        run_dir: The run's folder.
        checkpoint: `"latest"`, `"best"` or a step.
        allow_imports: Which code the run may name, as for `--allow_imports`. By default that is
            environments, parts, code in the working folder, and what you have trained with.
        **objects: Parts that had no import path in training, such as `torso=MyTorso`.
    """
    stored = StoredPolicy.load(Path(run_dir), checkpoint, objects, allow_imports)
    options = compilation.compiler_options(stored.resolved.settings.hardware.deterministic)
    policy = Policy(stored.q, stored.variables, options)
    policy._settings = stored.resolved.as_dict()
    return policy
