import numpy as np
import pytest
from scipy import stats

from qiln.reports import statistics


def arrays(*lists):
    return [np.array(values, float) for values in lists]


def test_mean_has_students_interval():
    # The standard error is sqrt(2.5 / 5), and t(4) is 2.776.
    assert statistics.mean(np.arange(1.0, 6)) == pytest.approx((3, 1.0368, 4.9632), abs=1e-4)


def test_mean_skips_missing_samples_and_gives_one_seed_no_interval():
    value, low, high = statistics.mean(np.array([[1, 7], [3, np.nan]]))
    assert value.tolist() == [2, 7]
    assert high[0] == pytest.approx(2 + 12.706, abs=1e-3)
    assert np.isnan([low[1], high[1]]).all()


def test_difference_is_welchs():
    ours, theirs = arrays([3, 9, 4, 8], [1, 2, 2.5])
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert statistics.difference(ours, theirs) == pytest.approx((6 - 5.5 / 3, *expected))
    assert statistics.difference(*arrays([5, 5], [2, 2])) == (3, 3, 3)


def test_iqm_ignores_the_outer_quarters():
    scores = arrays([-100, 2, 4, 6], [1, 3, 5, 1000])
    assert statistics.interquartile_mean(scores).value == pytest.approx(3.5)


@pytest.mark.parametrize("shape", [(2, 1), (3, 3), (5, 7), (2, 5, 3)])
def test_iqm_is_scipys_trimmed_mean(shape):
    scores = np.random.default_rng(0).normal(size=shape)
    expected = stats.trim_mean(np.concatenate(scores), 0.25)
    assert statistics.interquartile_mean(list(scores)).value == pytest.approx(expected)


def test_environments_count_equally_whatever_their_seeds():
    scores = arrays([0] * 6, [1] * 2)
    assert statistics.interquartile_mean(scores) == pytest.approx((0.5, 0.5, 0.5))
    assert statistics.profile(scores, np.array([0.5])).value == pytest.approx([0.5])


def test_profile_counts_runs_strictly_above():
    shares = statistics.profile(arrays([0, 1], [1, 2]), np.array([-1.0, 0, 1, 2]))
    assert shares.value == pytest.approx([1, 0.75, 0.25, 0])


def test_improvement_halves_ties_and_averages_environments():
    # 1.5 of 4 pairs in the first environment, and 5 of 6 in the second.
    chance = statistics.improvement(arrays([1, 3], [5, 7, 9]), arrays([2, 3], [4, 6]))
    assert chance.value == pytest.approx((1.5 / 4 + 5 / 6) / 2)


def test_three_wins_of_three_prove_little():
    chance = statistics.improvement(arrays([4, 5, 6]), arrays([1, 2, 3]))
    assert chance == pytest.approx((1, 0.025 ** (1 / 3), 1))


def test_a_single_seed_gives_no_bootstrap_interval():
    scores = arrays([1], [2, 3, 4])
    assert np.isnan(statistics.interquartile_mean(scores)[1:]).all()
    assert np.isnan(statistics.improvement(arrays([1, 2], [2, 3]), scores)[1:]).all()


def coverage(envs, seeds, trials):
    """How often the intervals of a mean, an IQM and an improvement hold the truth."""
    generator = np.random.default_rng(0)
    centers, spreads = np.linspace(0, 1, envs)[:, None], np.linspace(0.2, 0.6, envs)[:, None]

    def draw(count):
        return generator.normal(centers, spreads, (envs, count))

    true_iqm = stats.trim_mean(draw(100_000).ravel(), 0.25)
    truths = 0, true_iqm, stats.norm.cdf(0.2 / spreads / np.sqrt(2)).mean()
    hits = []
    for _ in range(trials):
        scores = list(draw(seeds))
        estimates = (
            statistics.mean(scores[0]),
            statistics.interquartile_mean(scores),
            statistics.improvement(list(draw(seeds) + 0.2), scores),
        )
        hits.append([x.low <= truth <= x.high for x, truth in zip(estimates, truths, strict=True)])
    return np.mean(hits, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, pytest.param(10, marks=pytest.mark.thorough)])
def test_intervals_cover_the_truth_about_95_times_in_100(seeds, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 400)
    assert coverage(5, seeds, trials=600) == pytest.approx([0.95] * 3, abs=0.04)
