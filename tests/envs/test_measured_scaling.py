"""Scaling follows the data where the declared bounds say nothing about it, and nowhere else."""

import dataclasses

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import qiln
from qiln.engine.actor import Actor
from qiln.envs.checker import check_environment
from qiln.envs.codec import spec_from_spaces
from qiln.envs.ranges import with_measured_range
from qiln.envs.settings import EnvSettings
from qiln.envs.sources import open_source
from qiln.export import export_policy
from qiln.export.formats import FORMATS
from qiln.export.graph import Graph
from qiln.export.verification import check
from qiln.networks.scaling import scale
from qiln.networks.settings import NetworkSettings
from qiln.types import Spec
from tests.support.exports import random_graph
from tests.support.runs import train
from tests.support.wayward_envs import CueTask

INFINITY = float("inf")


def checked_spec(env, **kwargs):
    settings = EnvSettings(env=env, env_kwargs=kwargs)
    return check_environment(open_source(settings), settings).spec


def measured(space, data):
    (leaf,) = spec_from_spaces(space, spaces.Discrete(2)).observations
    return with_measured_range(leaf, np.min(data, 0), np.max(data, 0))


def scaled(leaf, data, **settings):
    """What the network reads, once its running statistics have seen `data`."""

    class Scaler(nn.Module):
        @nn.compact
        def __call__(self, x):
            return scale(leaf, x, NetworkSettings(**settings), ())

    x = np.array(data, leaf.dtype)[:, None]
    return np.asarray(Scaler().apply(Scaler().init(jax.random.key(0), x), x, mutable=True)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "kwargs",
    [
        pytest.param({}, marks=pytest.mark.thorough),
        {"cues": [0, 1e-7], "bound": "inf"},
        pytest.param({"cues": [0, 1e-7], "bound": 1}, marks=pytest.mark.thorough),
        pytest.param({"cues": [0, 1], "shape": [3, 3, 1]}, marks=pytest.mark.thorough),
    ],
)
def test_the_cue_task_is_solved_with_no_flag(kwargs, tmp_path):
    flags = {"total_steps": 1_600, "learning_rate": 3e-3, "discount": 0.5, "eval_episodes": 8}
    result = train(tmp_path / "run", env=CueTask, env_kwargs=kwargs, **flags)
    assert result.seeds[0].score == 10

    policy, env = qiln.load_policy(result.run_dir), CueTask(**kwargs)
    assert [policy.act(np.full(env.observation_space.shape, cue)) for cue in env.cues] == [0, 1]
    export_policy(result.run_dir, tmp_path / "policy.stablehlo")  # It compares the two itself.


@pytest.mark.parametrize("is_vector", [False, True])
def test_differences_that_float32_cannot_hold_are_named(is_vector, caplog):
    def make():
        return CueTask((1e9, 1e9 + 1), INFINITY, dtype="float64")

    checked_spec((lambda: gymnasium.vector.SyncVectorEnv([make])) if is_vector else make)
    assert "from 1000000000.0 to 1000000001.0 in element 0" in caplog.text
    assert "float32" in caplog.text


@pytest.mark.parametrize(
    ("space", "cues"),
    [
        (spaces.Box(-1_000, 1_000, (1,)), (0, 1)),
        (spaces.Box(-1, 1, (1,)), (0, 1e-7)),
        (spaces.Box(-INFINITY, INFINITY, (1,)), (0, 1e-20)),
        (spaces.Box(-INFINITY, INFINITY, (1,)), (0, 1e25)),
        (spaces.Box(0, INFINITY, (1,)), (1e6, 1e6 + 1)),
        (spaces.Box(0, 65_535, (1,), np.uint16), (0, 60_000)),
    ],
)
def test_two_cues_become_minus_one_and_one(space, cues):
    data = [[cue] for cue in cues]
    np.testing.assert_allclose(scaled(measured(space, data), data), [[-1], [1]], rtol=1e-4)


def test_elements_that_fill_their_bounds_keep_them_and_so_does_an_explicit_flag():
    data = [[0, 0, 0], [1, 500, 0]]
    leaf = measured(spaces.Box(-1_000, 1_000, (3,)), data)
    np.testing.assert_allclose(scaled(leaf, data), [[-1, 0, 0], [1, 0.5, 0]], rtol=1e-4)
    np.testing.assert_allclose(scaled(leaf, data, normalize="bounds")[1], [1e-3, 0.5, 0], rtol=1e-4)
    np.testing.assert_array_equal(scaled(leaf, data, normalize="none"), data)


def test_elements_that_only_a_good_policy_moves_stay_of_order_one():
    leaf = measured(spaces.Box(-1_000, 1_000, (2,)), [[0, 0], [1e-3, 0]])
    np.testing.assert_allclose(scaled(leaf, [[0, 0], [900, 1]]), [[-1, -1], [1, 1]], rtol=1e-4)


def test_a_dim_picture_is_stretched_and_later_bright_pixels_stay_small():
    def pictures(*values):
        return [np.full((16, 16), value) for value in values]

    leaf = measured(spaces.Box(0, 255, (16, 16), np.uint8), pictures(0, 1))
    found = scaled(leaf, pictures(0, 1, 255))[:, 0, 0, 0]
    np.testing.assert_allclose(found, [0, 1, 1 + np.log(255)], rtol=1e-5)


def test_the_range_is_stored_only_where_there_is_one():
    spec = checked_spec(CueTask)
    assert (spec.observations[0].center, spec.observations[0].spread) == ((0.5,), (1.0,))
    assert Spec.from_json(spec.to_json()) == spec
    assert "spread" not in checked_spec(CueTask, bound=1).to_json()


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Acrobot-v1",
        "MountainCar-v0",
        pytest.param("LunarLander-v3", marks=pytest.mark.slow),
        *(
            pytest.param(env, marks=pytest.mark.thorough)
            for env in [
                "jax/CartPole-v1",
                "jax/Acrobot-v1",
                "jax/MountainCar-v0",
                "minatar/breakout",
                "ALE/Pong-v5",
            ]
        ),
    ],
)
def test_the_presets_environments_keep_their_scaling(env, caplog):
    assert not checked_spec(env).observations[0].spread
    assert "float32" not in caplog.text


@pytest.mark.slow
def test_onnx_scales_measured_and_stacked_leaves_as_the_policy_does():
    pytest.importorskip("jax2onnx")
    space = spaces.Dict(
        frames=spaces.Box(0, 255, (2, 8, 8, 3), np.uint8), vector=spaces.Box(-1_000, 1_000, (2,))
    )
    graph = random_graph(space, spaces.Discrete(2))
    frames, vector = graph.q.spec.observations
    leaves = (
        dataclasses.replace(frames, center=(1.0,), spread=(2.0,)),
        dataclasses.replace(vector, center=(0.5, 0.0), spread=(1.0, 0.0)),
    )
    spec = dataclasses.replace(graph.q.spec, observations=leaves)
    q, onnx = dataclasses.replace(graph.q, spec=spec), FORMATS[".onnx"]
    graph = Graph(q, Actor(q).init(jax.random.key(0)))
    assert check(graph, onnx.read(onnx.write(graph))) < 1e-4
