"""Passwords, keys and tokens reach the user's code, and nothing that qiln writes or prints."""

import dataclasses
import functools
import json

import pytest

import qiln
from qiln.agents.bootstraps import Max
from qiln.configs.config import given_in
from qiln.configs.fingerprints import fingerprint
from qiln.configs.resolve import resolve_flags, resolve_stored
from qiln.redaction import redact
from qiln.reports.analysis import analyze
from tests.support.runs import as_flags, command, tiny, train_command
from tests.support.synthetic_runs import write_run
from tests.support.training import HOST, contents, copy_of
from tests.support.user_envs import Steady

pytestmark = pytest.mark.usefixtures("shared_random_play")

HERE = "tests.runs.test_secrets:"


def plant(api_key, url="", num_keys=0):
    """Stands for a plant behind a service, whose error quotes the key that it refuses."""
    import gymnasium

    if not api_key.startswith("hunter"):
        raise PermissionError(f"Nobody knows {api_key}.")
    return gymnasium.make("CartPole-v1")


def keywords(key):
    return json.dumps({"api_key": key, "url": f"pg://ann:{key}@db/plant", "num_keys": 3})


@dataclasses.dataclass(frozen=True)
class Remote(Max):
    service_token: str = ""


@dataclasses.dataclass(frozen=True)
class WithDefault(Max):
    service_token: str = "hunter-default"


CONFIGURED = Remote(service_token="hunter-instance")


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"api_key": "a", "apiKey": "b", "API-KEY": "c", "apikey": "d"}, None),
        ({"password": 123456, "db_pass": "b", "client_secret": "c", "token": "abcd"}, None),
        ({"aws_secret_access_key": "a", "hf_token": "abcd", "Authorization": "Basic YQ=="}, None),
        ({"key": "3f9a8b7c6d5e4f3a", "weather_key": "123e4567-e89b-12d3-a456-426614174000"}, None),
        ({"llm": "sk-proj-abcdefghijklmnopqrstuvwx"}, None),
        ({"a": [{"X-Api-Key": "b", "n": 1}]}, {"a": [{"X-Api-Key": "<secret>", "n": 1}]}),
        ({"auth": ["ann", "b"]}, {"auth": ["<secret>", "<secret>"]}),
        ({"credentials": {"code": "b"}}, {"credentials": {"code": "<secret>"}}),
        ("pg://ann:p@ss/w#rd@db:5432/x", "pg://ann:<secret>@db:5432/x"),
        ("redis://:pw@a,redis://:pw@b", "redis://:<secret>@a,redis://:<secret>@b"),
        ("https://a/b?n=1&access_token=abcd&m=2", "https://a/b?n=1&access_token=<secret>&m=2"),
        ("Server=db;Pwd=abc;Db=x", "Server=db;Pwd=<secret>;Db=x"),
        ('{"password": "a b", "n": "c"}', '{"password": "<secret>", "n": "c"}'),
        ({"api_key_prod": "a", "password2": "b", "pw": "c", "passcode": 1234}, None),
        ({"db_password_reader": "a", "token_2": "abcd", "key_eu": "3f9a8b7c6d5e4f3a"}, None),
        ({"tokens": {"a": "3f9a8b7c6d5e", "b": "c"}}, {"tokens": {"a": "<secret>", "b": "c"}}),
        (
            ["X-Api-Key: a", "Authorization: Basic YQ==", "Accept: b"],
            ["X-Api-Key: <secret>", "Authorization: <secret>", "Accept: b"],
        ),
        ([["X-Api-Key", "a"], ["Accept", "b"]], [["X-Api-Key", "<secret>"], ["Accept", "b"]]),
        (["sim", "--password", "a", "-n", "b"], ["sim", "--password", "<secret>", "-n", "b"]),
        ("sim --api-key a --pw 'b c' -n d", "sim --api-key <secret> --pw '<secret>' -n d"),
        ("get -H 'X-Api-Key: a' b", "get -H 'X-Api-Key: <secret>' b"),
        ('["--password", "a"]', '["--password", "<secret>"]'),
        ("postgres://ann:12/xyz@db/x", "postgres://ann:<secret>@db/x"),
        ("ann:a@tcp(db:3306)/plant", "ann:<secret>@tcp(db:3306)/plant"),
        ("ann:a@db:3306", "ann:<secret>@db:3306"),
        ("Server=x;Password = a b;Pwd={c;d}", "Server=x;Password = <secret>;Pwd=<secret>"),
        ("https://a/w?appid=3f9a8b7c6d5e&q=b", "https://a/w?appid=<secret>&q=b"),
        ("keyserver=https://a?token=abcd", "keyserver=https://a?token=<secret>"),
    ],
)
def test_a_secret_is_replaced(value, stored):
    stored = stored or dict.fromkeys(value, "<secret>")
    assert redact(value) == stored and redact(stored) == stored


def test_ordinary_keywords_stay():
    ordinary = {
        **{"num_keys": 3, "key_size": 2, "max_tokens": 9, "tokens": ["wood"], "token": "X"},
        **{"key": "red", "obs_key": "observation_v2", "pad_token": "[PAD]", "keys": ["a", "b"]},
        **{"password_file": "a.txt", "api_key_env": "KEY", "secret_word": "apple", "secret": 7},
        **{"author": "ann", "compass": "north", "monkey": "bo", "use_auth": True, "api_key": ""},
        **{"url": "http://ann@db:80/a@b?key=red", "id": "minigrid:MiniGrid-Empty-5x5-v0"},
        **{"moves": ["pass", "bet"], "items": ["key", "door"], "password_length": 8, "appid": "7"},
        **{
            "args": ["--password-file", "a", "--no-auth", "b", "--auth", "--fast"],
            "goal": "key: a",
        },
        **{"cmd": "sim --num-keys 3 --max-tokens 9", "auth_mode": "basic", "mail": "mailto:a@b.c"},
    }
    assert redact(ordinary) == ordinary


def test_a_key_is_stored_nowhere_and_may_be_rotated(tmp_path):
    run_dir, outcomes = tmp_path / "run", []

    def train(key, **changes):
        flags = {"env": f"{HERE}plant", "env_kwargs": keywords(key), "total_steps": 8}
        held_out = json.dumps({"api_key": key})
        flags |= {"eval_env_kwargs": held_out, "label": f"at ftp://ann:{key}@db", "quiet": False}
        outcomes.append(train_command(run_dir, **flags | changes))
        return outcomes[-1]

    assert train("hunter-one").status == 0
    stored = (run_dir / "config.flags").read_text()
    assert '"pg://ann:<secret>@db/plant", "num_keys": 3' in stored
    assert "is finished" in train("hunter-one").stderr
    assert "secret in --env_kwargs has changed" in train("hunter-two").stderr
    assert (run_dir / "config.flags").read_text() == stored
    assert train("hunter-two", total_steps=16).status == 0
    assert "cannot change --env_kwargs" in train("hunter-two", env_kwargs='{"num_keys": 4}').stderr
    refused = train("expired-hunter", total_steps=24)
    assert refused.status == 2 and "Nobody knows <secret>" in refused.stderr

    again = f"--flagfile={run_dir}/config.flags", f"--run_dir={tmp_path / 'new'}"
    for name, *flags in [("train", f"--run_dir={run_dir}"), ("train", *again)]:
        outcome = command(name, *flags)
        assert outcome.status == 2 and """Pass --env_kwargs='{"api_key": "<s""" in outcome.stderr
    assert "Pass --env_kwargs" in command("eval", f"--run_dir={run_dir}").stderr
    given = f"--run_dir={run_dir}", f"--env_kwargs={keywords('hunter-two')}"
    assert "Pass --eval_env_kwargs" in command("eval", *given).stderr
    assert command("eval", *given, '--eval_env_kwargs={"api_key": "hunter-two"}').status == 0
    assert qiln.load_policy(run_dir).act([0.1] * 4) in (0, 1)

    assert not [path for path, data in contents(run_dir).items() if b"hunter" in data]
    assert not [one for one in outcomes if "hunter" in one.stdout + one.stderr]


def shop(api_key, pay=1, limit=5, **_):
    return Steady(limit, pay)


def test_a_secret_that_is_given_again_joins_the_other_keywords(tmp_path):
    run_dir, again = tmp_path / "run", '--env_kwargs={"api_key": "hunter-one"}'
    flags = {"env_kwargs": '{"pay": 3, "api_key": "hunter-one"}', "eval_env_kwargs": '{"limit": 7}'}
    assert train_command(run_dir, env=f"{HERE}shop", total_steps=8, **flags).status == 0
    assert '"mean_return": 21.0' in command("eval", f"--run_dir={run_dir}", again).stdout
    assert command("train", f"--run_dir={run_dir}", again).status == 0
    config = qiln.Config(run_dir / "config.flags", env_kwargs={"api_key": "b"})
    assert config.settings["env_kwargs"] == {"pay": 3, "api_key": "b"}
    assert config.replace(env_kwargs={"pay": 2}).settings["env_kwargs"] == {"pay": 2}

    # The user has vouched for the secret only, and not for the code that the run names beside it.
    with (run_dir / "config.flags").open("a") as file:
        file.write('--env_kwargs={"api_key": "<secret>", "entry_point": "json:loads"}\n')
    anew = f"--flagfile={run_dir}/config.flags", f"--run_dir={tmp_path / 'new'}"
    for words in [
        ("eval", f"--run_dir={run_dir}"),
        ("train", f"--run_dir={run_dir}"),
        ("train", *anew),
    ]:
        assert "standard library" in command(*words, again).stderr


def test_a_run_that_stored_its_key_gives_it_up(host_run, tmp_path):
    run_dir = copy_of(host_run, tmp_path)
    with (run_dir / "config.flags").open("a") as file:
        file.write(f"--env={HERE}plant\n--env_kwargs={keywords('hunter-old')}\n")
    flags = {"env": None, "total_steps": 404, "checkpoint_every": 100}
    assert train_command(run_dir, env_kwargs=keywords("hunter-new"), **HOST | flags).status == 0
    assert "hunter" not in (run_dir / "config.flags").read_text()


def test_a_report_shows_no_key_and_pools_runs_across_a_rotation(tmp_path):
    for seed, key in enumerate(["hunter-one", "hunter-two"]):
        write_run(tmp_path / str(seed), [1, 2], seed=seed, env_kwargs=keywords(key), db_pass=key)
    (result,) = analyze([str(tmp_path)]).results
    assert len(result.runs) == 2 and "hunter" not in repr(result)


def resolved(**settings):
    return resolve_flags(given_in(qiln.Config(agent="dqn", **settings)), {})


def test_what_a_tracker_gets_holds_no_secret():
    settings = {"env_kwargs": keywords("hunter-one"), "service_token": "hunter-two"}
    sent = resolved(bootstrap=f"{HERE}Remote", **settings).as_json()
    assert sent["env_kwargs"]["num_keys"] == 3 and "hunter" not in json.dumps(sent)
    assert "hunter" not in repr(qiln.Config(bootstrap=f"{HERE}Remote", **settings))


def test_the_secret_of_a_part_is_given_again_unless_its_code_holds_it():
    stored = resolved(bootstrap=f"{HERE}Remote", service_token="hunter-one").texts
    with pytest.raises(qiln.UsageError, match="Pass --service_token='<secret>' with"):
        resolve_stored({}, stored)[0].require_objects()
    given = given_in(qiln.Config(bootstrap=f"{HERE}Remote", service_token="hunter-two"))
    again, changes = resolve_stored(given, stored)
    assert again.values["service_token"] == "hunter-two" and not changes

    for part, token in [("WithDefault", "hunter-default"), ("CONFIGURED", "hunter-instance")]:
        again, changes = resolve_stored({}, resolved(bootstrap=f"{HERE}{part}").texts)
        assert again.values["service_token"] == token and not changes


def test_an_object_is_the_same_with_another_key():
    def digests(key, pay=1):
        return fingerprint(functools.partial(Steady, api_key=key, url=f"a://b:{key}@c", pay=pay))

    assert digests("one") == digests("two") != digests("one", pay=2)


def test_a_sweep_names_its_folders_without_secrets():
    def listed(*values):
        over = f"--over=env_kwargs {' '.join(values)}"
        return command("sweep", *as_flags(tiny("out")), over, "--list")

    first = listed(keywords("hunter-one"), "{}")
    assert first.status == 0 and "hunter" not in first.stdout
    assert listed(keywords("hunter-two"), "{}").stdout == first.stdout
    twins = listed(keywords("hunter-one"), keywords("hunter-two"))
    assert twins.status == 2 and "differ only in a password" in twins.stderr


@pytest.mark.parametrize(
    "flag",
    [
        "--data=https://ann:swordfish1@db/steps.csv",
        "--data=https://db/steps.csv?token=swordfish2",
        "--env_kwargs={'size': 1, 'api_key': 'swordfish3-and-much-more-than-a-message-would-show'}",
    ],
)
def test_an_error_quotes_no_secret(flag, tmp_path):
    outcome = command("train", "--agent=bc", flag, f"--run_dir={tmp_path}")
    assert outcome.status == 2 and "<secret>" in outcome.stderr and "sword" not in outcome.stderr
