import gymnasium
import numpy as np
import pytest

from qiln.envs.checker import check_environment
from qiln.envs.settings import EnvSettings
from qiln.envs.sources import open_source
from qiln.errors import UsageError
from tests.support.host_envs import Counter, Faulty, Masked


def check(env, **kwargs):
    settings = EnvSettings(env=env, env_kwargs=kwargs)
    return check_environment(open_source(settings), settings)


def test_random_play_obeys_masks_and_leaves_resets_out():
    play = check(Masked)  # Four rewards of 1 and a reset, 200 times.
    assert play.rewards.tolist() == [1] * 800
    assert play.mean_return == 4


def test_the_play_repeats_and_a_sound_environment_gets_no_warning(caplog):
    first, second = check(Counter, length=50), check(Counter, length=50)
    np.testing.assert_array_equal(first.rewards, second.rewards)
    assert set(first.rewards) == {-1, 0, 1}
    assert not [text for text in caplog.messages if "steps a second" not in text]


@pytest.mark.parametrize("env", ["Blackjack-v1", "FrozenLake-v1", "Taxi-v4"])
def test_toy_text_passes(env):
    assert check(env).mean_return < 0.5


def test_device_environments_are_played_too():
    play = check("jax/MountainCar-v0")  # Random play always meets the limit of 200 steps.
    assert (play.mean_return, len(play.rewards), play.steps_per_second) == (-200, 996, None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("four_values", "four values"),
        ("nan_reward", "reward of nan"),
        ("no_reward", "one number, not None"),
        ("nan_observation", "NaN"),
        ("far_outside", r"held 250 in element 1, outside .* \[0, 100\]"),
        ("wrong_shape", r"shape \(1,\)"),
        ("raise", "KeyError: 'gearbox'"),
    ],
)
def test_faults_are_named(fault, cause):
    with pytest.raises(UsageError, match=cause):
        check(Faulty, fault=fault, after=5)


@pytest.mark.parametrize("value", [5, 0.5])
def test_a_value_that_is_no_category_is_named(value):
    def make():
        return gymnasium.wrappers.TransformObservation(Masked(), lambda _: value, None)

    with pytest.raises(UsageError, match=f"{value}.* outside its space"):
        check(make)


@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_a_mask_of_the_wrong_length_is_named(source):
    with pytest.raises(UsageError, match="length 4, not 3"):
        check(Masked, source=source, size=4)


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda: Faulty("global_generator"), "NumPy's global generator"),
        (lambda: Faulty("unseeded"), "ignores its seed"),
        (lambda: Faulty("just_outside"), "held 101"),
        (lambda: Faulty("slow"), "--num_envs and --num_workers"),
    ],
)
def test_doubts_get_a_warning(make, warning, caplog):
    check(make)
    assert warning in caplog.text
