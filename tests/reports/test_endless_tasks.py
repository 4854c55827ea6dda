import json

from qiln.reports.analysis import analyze
from tests.support.synthetic_runs import write_run


def write_endless(path, returns, **flags):
    log = write_run(path, returns, **flags) / "metrics.jsonl"
    lines = map(json.loads, log.read_text().splitlines())
    lines = (line | {"eval/reward_per_step": line["eval/return"] / 1_000} for line in lines)
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))


def scores(analysis):
    return {one.task: (one.metric, one.score.value) for one in analysis.results}


def test_a_task_is_scored_by_the_step_only_if_none_of_its_runs_ends_an_episode(tmp_path):
    write_endless(tmp_path / "stock", [-9_000, -7_000], env="shop:Stock")
    write_endless(tmp_path / "lost", [-1_000, -1_000], env="shop:Maze")
    write_run(tmp_path / "found", [-1_000, -40], env="shop:Maze", seed=1)
    assert analyze([str(tmp_path / "stock")]).metric == "eval/reward_per_step"

    both = analyze([str(tmp_path)])
    assert scores(both) == {
        "shop:Maze": ("eval/return", -520),
        "shop:Stock": ("eval/reward_per_step", -7),
    }
    assert "Scored by the reward a step, as they never end: shop:Stock." in both.notes
    assert scores(analyze([str(tmp_path)], "eval/return"))["shop:Stock"] == ("eval/return", -7_000)
