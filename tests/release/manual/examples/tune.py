"""Tuning with Optuna. A callback reports each evaluation, and stops the trials that lag behind.

pip install optuna && python examples/tune.py
"""

import optuna

import qiln


def objective(trial, base):
    def report(line):
        if "eval/return" not in line:
            return False
        trial.report(line["eval/return"], line["step"])
        return trial.should_prune()  # True saves the run and stops it.

    config = base.replace(
        learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        n_step=trial.suggest_int("n_step", 1, 5),
    )
    result = qiln.train(config, callback=report)
    trial.set_user_attr("run_dir", str(result.run_dir))
    if result.stopped:
        raise optuna.TrialPruned
    return result.score


def main(trials=20, **changes):
    base = qiln.Config(env="jax/CartPole-v1", total_steps=50_000, eval_every=10_000, quiet=True)
    base = base.replace(**changes)
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner())
    # A trial that diverges raises RunError, and the study goes on without it.
    study.optimize(lambda trial: objective(trial, base), n_trials=trials, catch=qiln.RunError)
    best = study.best_trial
    print(f"Best return {best.value:.0f}, with {best.params}, in {best.user_attrs['run_dir']}")


if __name__ == "__main__":
    main()
