"""Policies with random weights, which exercise an export better than briefly trained ones."""

import jax
import numpy as np

from qiln.configs.config import recipe_of
from qiln.configs.resolve import resolve_flags
from qiln.configs.schema import Entry
from qiln.engine.actor import Actor
from qiln.engine.q_function import QFunction
from qiln.envs.codec import spec_from_spaces
from qiln.export.graph import Graph

PLAIN = {"agent": "dqn", "hidden_sizes": "16"}


def random_graph(observation_space, action_space, mask_source=None, **flags):
    given = {name: Entry(value) for name, value in (PLAIN | flags).items()}
    spec = spec_from_spaces(observation_space, action_space, mask_source)
    q, random = (
        QFunction(resolve_flags(given, recipe_of(given)).settings.agent, spec),
        np.random.default_rng(0),
    )

    def draw(like):
        fan_in = np.prod(like.shape[:-1]) if like.ndim > 1 else 4
        return np.asarray(random.normal(size=like.shape) / np.sqrt(fan_in), like.dtype)

    variables = jax.tree.map(draw, jax.eval_shape(Actor(q).init, jax.random.key(0)))
    variances = jax.tree.map(lambda x: np.abs(x) + 0.5, variables.statistics)
    variables = q.scales.started(variables._replace(statistics=variances))
    scale = variables.reward_scale and variables.reward_scale._replace(factor=np.float32(2))
    return Graph(q, variables._replace(reward_scale=scale))
