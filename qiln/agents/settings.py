"""The parts of an agent, and the mixes of them that are refused."""

import dataclasses
from collections.abc import Callable

import optax

from qiln.agents.augmentation import Augmentation
from qiln.agents.bootstraps import BOOTSTRAPS, Bootstrap, Max, Soft
from qiln.agents.exploration import EXPLORATIONS, Exploration, SoftPolicy
from qiln.agents.optimizers import OPTIMIZERS, Optimizer
from qiln.agents.regularizers import Regularizers
from qiln.agents.returns import RETURNS, Lambda, Return, RolloutLambda
from qiln.agents.value_models import VALUE_MODELS, ValueModel
from qiln.agents.views import Transition
from qiln.errors import UsageError
from qiln.networks.settings import NetworkSettings
from qiln.replay import Prioritized, Uniform
from qiln.replay.rollout import Rollout
from qiln.replay.sampler import Sampler, SteadySampler
from qiln.settings import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Check,
    Needs,
    between,
    choice,
    group,
    setting,
)
from qiln.types import Array, Spec

SAMPLERS = {"prioritized": Prioritized, "uniform": Uniform, "rollout": Rollout}


@dataclasses.dataclass(frozen=True)
class AgentSettings:
    """What is learned, and how."""

    network: NetworkSettings = group(NetworkSettings)
    value_model: ValueModel = choice(VALUE_MODELS, "What the network's outputs mean.")
    bootstrap: Bootstrap = choice(BOOTSTRAPS, "Which next actions a target averages over.")
    returns: Return = choice(RETURNS, "How rewards fold into a target.")
    discount: float = setting(0.99, "The discount rate.", FRACTION)
    reward_scale: float | None = setting(
        None, "Multiplies rewards for the learner; auto is from random play.", POSITIVE
    )
    clip_rewards: bool = setting(False, "Clip the learner's scaled rewards to [-1, 1].")
    value_rescaling: bool = setting(False, "Learn values squashed by an invertible square root.")
    sequence_length: int = setting(1, "Steps learned from in each item.", between(1, 1_000))
    burn_in: int = setting(
        0,
        "Steps before them that only refresh the stored recurrent state.",
        between(0, 1_000),
        needs=Needs("core", lambda core: core != "none"),
    )
    exploration: Exploration = choice(EXPLORATIONS, "How the actor chooses.")
    replay: Sampler = choice(SAMPLERS, "How items are drawn from the ring.")
    batch_size: int = setting(64, "Items in an update, over all devices.", between(1, 1_048_576))
    augmentation: Augmentation = group(Augmentation)
    regularizers: Regularizers = group(Regularizers)
    extra_loss: Callable[[Transition], Array] | None = choice(
        {"none": None}, "Your own term of the objective."
    )
    optimizer: Optimizer | optax.GradientTransformation = choice(
        OPTIMIZERS, "How gradients change the parameters."
    )
    max_grad_norm: float = setting(10.0, "Clip gradients to this norm; 0 does not.", NOT_NEGATIVE)
    target_period_updates: int = setting(
        100, "Updates between moves of the target network; 0 has none.", between(0, 2**30)
    )
    target_step_size: float = setting(
        1.0,
        "How far each move goes: 1 copies, and less is a Polyak average.",
        Check("above 0 and at most 1", lambda size: 0 < size <= 1),
        needs=Needs("target_period_updates"),
    )


def refuse_senseless_mix(settings: AgentSettings, spec: Spec) -> None:
    """Raises a `UsageError` that names both flags if two settings cannot work together."""
    returns, network = settings.returns, settings.network
    stored_targets = isinstance(returns, RolloutLambda)
    has_pictures = any(leaf.kind == "picture" for leaf in spec.observations)
    rules = {
        "These --returns fold means, and this --value_model backs up whole distributions. "
        "Use --returns=n_step, or --value_model=scalar or histogram.": (
            returns.folds_means and not settings.value_model.backs_up_means
        ),
        "These --returns need a --sequence_length above 1.": (
            isinstance(returns, Lambda) and not stored_targets and settings.sequence_length == 1
        ),
        "--returns=rollout_lambda needs --replay=rollout.": (
            stored_targets and not isinstance(settings.replay, Rollout)
        ),
        "--returns=rollout_lambda bootstraps from the actor's best values, so it needs "
        "--bootstrap=max without --double.": stored_targets and settings.bootstrap != Max(),
        "--batch_size is larger than --replay_capacity.": (
            isinstance(settings.replay, SteadySampler)
            and settings.batch_size > settings.replay.replay_capacity
        ),
        "--exploration=soft_policy needs --bootstrap=soft or munchausen.": (
            isinstance(settings.exploration, SoftPolicy)
            and not isinstance(settings.bootstrap, Soft)
        ),
        "--constraint_weight needs a target network, and --target_period_updates=0 has none.": (
            settings.regularizers.constraint_weight and not settings.target_period_updates
        ),
        "--random_shift and --random_intensity need pictures, and this --env has none.": (
            settings.augmentation.enabled and not has_pictures
        ),
        "--picture_encoder needs pictures, and this --env has none.": (
            network.picture_encoder and not has_pictures
        ),
        "--spectral_norm needs --hidden_sizes, or --picture_encoder=impala.": (
            network.spectral_norm
            and not (network.hidden_sizes or network.picture_encoder == "impala")
        ),
    }
    for message, broken in rules.items():
        if broken:
            raise UsageError(message)
