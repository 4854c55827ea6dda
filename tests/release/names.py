"""The names that the released manual gives, and those that stored runs hold."""

API = {
    "qiln": (
        "Config train Result SeedResult load_policy Policy JaxEnv JaxGame QilnError UsageError "
        "RunError"
    ),
    "qiln.export": ("export_policy"),
    "qiln.losses": (
        "c51_loss dqn_loss epsilon_greedy huber lambda_returns n_step_return project_atoms "
        "project_gaussian quantile_loss retrace_returns select softmax squared squash unsquash "
        "weighted_mean"
    ),
    "qiln.replay": (
        "Replay ReplayState Draw Uniform Prioritized Sampler SteadySampler Geometry Plan"
    ),
    "qiln.agents": (
        "FRACTION NOT_NEGATIVE POSITIVE RECIPES Ahead Atoms Backup Bootstrap Critics Decision "
        "Estimates Exploration Optimizer Return Row Setup Situation Step Term Transition Update "
        "ValueModel Weights Window between setting"
    ),
}
# A run stores a class by its import path, when it is given one from Python.
STORED_CLASSES = {
    "qiln.agents.bootstraps": ("Advantage Expected Max Munchausen Soft Taken"),
    "qiln.agents.critics": ("Independent Mean Minimum"),
    "qiln.agents.exploration": ("Boltzmann EpsilonGreedy EpsilonRepeat Greedy SoftPolicy Thompson"),
    "qiln.agents.optimizers": ("Adam AdamW GradientDescent RMSprop RectifiedAdam"),
    "qiln.agents.returns": ("Lambda NStep Retrace RolloutLambda Watkins"),
    "qiln.agents.value_models": ("Categorical Histogram ImplicitQuantiles Quantiles Scalar"),
    "qiln.envs.device.classic": ("Acrobot CartPole MountainCar"),
    "qiln.envs.device.deep_sea": ("DeepSea"),
    "qiln.envs.device.gymnax": ("GymnaxEnv"),
    "qiln.envs.device.minatar": ("Asterix Breakout Freeway PgxGame Seaquest SpaceInvaders"),
    "qiln.replay.prioritized": ("Prioritized"),
    "qiln.replay.rollout": ("Rollout"),
    "qiln.replay.uniform": ("Uniform"),
}
RECIPES = """
allround dqn double_dqn c51 rainbow qr_dqn iqn hl_gauss munchausen sarsa expected_sarsa discrete_sac
pqn r2d2 bbf bootstrapped_dqn rnd bc cql bcq sqil dqfd
"""
PRESETS = """
acrobot atari100k_bbf atari100k_der atari100k_drq atari_btr atari_btr_fast atari_c51 atari_dqn
atari_fast atari_rainbow atari_rainbow_dopamine cartpole_c51 cartpole_double_dqn cartpole_dqn
connect_four lunarlander minatar100k minatar_dqn minatar_fast minatar_rainbow mountaincar taxi
tic_tac_toe
"""
TAGS = """
actions/-1 actions/0 actions/1 actor/entropy actor/epsilon eval/capped_episodes eval/episode_length
eval/return eval/return_std info/time learner/clipped_above learner/clipped_below
learner/explained_variance learner/grad_norm learner/learning_rate learner/loss learner/loss_td
learner/q_max learner/q_mean learner/q_min learner/q_std learner/target learner/td_error_max
learner/td_error_mean learner/td_error_min learner/td_error_std learner/updates replay/priority_max
replay/priority_mean replay/priority_min replay/priority_std replay/size step time/acting_seconds
time/compiling_seconds time/elapsed_seconds time/evaluating_seconds time/fused_seconds
time/learning_seconds time/saving_seconds time/steps_per_second time/waiting_seconds
train/episode_length train/return
"""
