"""Two-player Hanabi through OpenSpiel, as a PettingZoo game. Its players share their rewards.

pip install ".[pettingzoo]" open_spiel
python examples/hanabi.py
"""

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv

import qiln

# The game that DeepMind's Hanabi Learning Environment calls small. Its best score is 10, and a
# card that is played wrongly ends it with 0.
SMALL = {"colors": 2, "ranks": 5, "hand_size": 2, "max_information_tokens": 3, "max_life_tokens": 1}


class Hanabi(AECEnv):
    """Each player sees the other's cards, and of its own only what it has been told."""

    possible_agents = (0, 1)

    def __init__(self, **rules):
        self.metadata = {"cooperative": True}
        self.game = pyspiel.load_game("hanabi", {"players": 2} | SMALL | rules)

    def observation_space(self, agent):
        return spaces.Dict(
            observation=spaces.MultiBinary(self.game.observation_tensor_size()),
            action_mask=spaces.MultiBinary(self.game.num_distinct_actions()),
        )

    def action_space(self, agent):
        return spaces.Discrete(self.game.num_distinct_actions())

    def reset(self, seed=None, options=None):
        self.dealer, self.position = np.random.default_rng(seed), self.game.new_initial_state()
        self.agents = list(self.possible_agents)
        self.infos = {agent: {} for agent in self.agents}
        self.truncations = dict.fromkeys(self.agents, False)
        self._go_on(reward=0.0)

    def step(self, action):
        self.position.apply_action(action)
        self._go_on(self.position.rewards()[0])

    def observe(self, agent):
        mask = np.zeros(self.game.num_distinct_actions(), np.int8)
        mask[self.position.legal_actions(agent)] = 1
        cards = np.array(self.position.observation_tensor(agent), np.int8)
        return {"observation": cards, "action_mask": mask}

    def _go_on(self, reward):
        """Deals any cards that are due, and passes the turn."""
        while self.position.is_chance_node():
            cards, chances = zip(*self.position.chance_outcomes(), strict=True)
            drawn = np.searchsorted(np.cumsum(chances[:-1]), self.dealer.random())
            self.position.apply_action(cards[drawn])
        self.rewards = dict.fromkeys(self.agents, reward)
        self.terminations = dict.fromkeys(self.agents, self.position.is_terminal())
        if not self.position.is_terminal():
            self.agent_selection = self.position.current_player()


def main(total_steps=1_000_000, **changes):
    config = qiln.Config(
        env=Hanabi,
        agent="double_dqn",
        total_steps=total_steps,
        num_envs=64,
        hidden_sizes=(256,),
        dueling=True,
        layer_norm=True,
        replay="uniform",
        batch_size=128,
        steps_per_update=64,
        target_period_updates=50,
        learning_rate=2e-3,
        learning_rate_steps=total_steps,
        epsilon_steps=total_steps // 4,
        log_every=total_steps // 20,
        eval_every=0,
        eval_episodes=1_000,
    )
    result = qiln.train(config.replace(**changes))
    print(f"Mean score of 10: {result.score:.2f}")
    return result.score


if __name__ == "__main__":
    main()
