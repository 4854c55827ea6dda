"""Which entries of a Dict observation the network sees."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qiln
from qiln.envs.checker import check_environment
from qiln.envs.settings import EnvSettings
from qiln.envs.sources import open_source
from qiln.errors import RunError, UsageError
from qiln.types import Spec
from tests.support.host_envs import advance, opened
from tests.support.runs import train


class Errand(gymnasium.Env):
    observation_space = spaces.Dict(
        mission=spaces.Text(9),
        room=spaces.Discrete(3),
        goal=spaces.Dict(x=spaces.Discrete(2), y=spaces.Discrete(2)),
        action_mask=spaces.MultiBinary(2),
    )
    action_space = spaces.Discrete(2)

    def __init__(self, missions=("fetch",)):
        self.missions = missions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mission = str(self.np_random.choice(self.missions))
        return self.step(0)[0], {}

    def step(self, action):
        room, mask = int(self.np_random.integers(3)), np.ones(2, np.int8)
        seen = {"mission": self.mission, "room": room, "goal": {"x": 0, "y": 1}}
        return seen | {"action_mask": mask}, 1.0, room == 0, False, {}


def errands(missions=("fetch",)):
    return gymnasium.vector.SyncVectorEnv([lambda: Errand(missions)] * 2)


def checked(env, keys=(), **kwargs):
    settings = EnvSettings(env=env, env_kwargs=kwargs, observation_keys=keys)
    return check_environment(open_source(settings), settings).spec


@pytest.mark.parametrize("env", [Errand, errands])
def test_constant_text_is_left_out_and_changing_text_is_refused(env, caplog):
    spec = checked(env)
    assert [leaf.path for leaf in spec.observations] == [("goal", "x"), ("goal", "y"), ("room",)]
    assert "observation['mission'] is left out" in caplog.text
    assert Spec.from_json(spec.to_json()) == spec
    with pytest.raises(UsageError, match=r"'mission'.*--observation_keys=goal\.x,goal\.y,room$"):
        checked(env, missions=("fetch", "drop"))


class LateErrand(Errand):
    steps = 0

    def step(self, action):
        self.steps += 1
        self.mission = "drop" if self.steps > 2_000 else "fetch"
        return super().step(action)


@pytest.mark.parametrize("purpose", ["training", "evaluation"])
@pytest.mark.parametrize(
    "env", [LateErrand, lambda: gymnasium.vector.SyncVectorEnv([LateErrand] * 2)]
)
def test_text_that_changes_after_the_random_play_is_named(env, purpose):
    with opened(env, purpose=purpose) as envs:
        envs.reset()
        advance(envs, np.zeros((1_999, 2)))
        with pytest.raises(RunError, match=r"observation\['mission'\], and it has changed"):
            advance(envs, np.zeros((1, 2)))


@pytest.mark.parametrize(
    ("keys", "paths"),
    [(("goal",), [("goal", "x"), ("goal", "y")]), (("room", "goal.y"), [("goal", "y"), ("room",)])],
)
def test_keys_pick_entries_and_keep_the_mask(keys, paths, caplog):
    spec = checked(Errand, keys, missions=("fetch", "drop"))
    assert [leaf.path for leaf in spec.observations] == paths
    assert spec.mask_source == "observation"
    assert not caplog.text


@pytest.mark.parametrize(
    ("env", "key", "message"),
    [
        (Errand, "rooms", "only: action_mask, goal, goal.x, goal.y, mission, room. Did you mean r"),
        (Errand, "mission", "is a Text space.*--observation_keys"),
        ("CartPole-v1", "room", "this one is a Box"),
        ("jax/CartPole-v1", "room", "this one is a Box"),
        ("ALE/Pong-v5", "room", "this one is a Box"),
    ],
)
def test_wrong_keys_are_refused(env, key, message):
    with pytest.raises(UsageError, match=message):
        checked(env, (key,))


@pytest.mark.slow
def test_a_run_continues_and_its_policy_takes_the_whole_observation(tmp_path):
    flags = {"env": f"{__name__}:Errand", "observation_keys": "room", "eval_episodes": 0}
    train(tmp_path, **flags, total_steps=100)
    qiln.train(qiln.Config(run_dir=str(tmp_path), total_steps=200, quiet=True))
    observation, _ = Errand().reset(seed=0)
    assert qiln.load_policy(tmp_path).act(observation | {"action_mask": [0, 1]}) == 1
