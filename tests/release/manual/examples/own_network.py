"""A Flax torso of your own. qiln scales its inputs, and puts any agent's heads on top of it.

python examples/own_network.py
qiln train --env=jax/CartPole-v1 --agent=c51 --torso=examples.own_network:Residual
"""

import flax.linen as nn

import qiln


class Residual(nn.Module):
    """Maps vectors `[batch, features]` to `[batch, width]`."""

    width: int = 64
    blocks: int = 2

    @nn.compact
    def __call__(self, x, train):  # `train` is optional: True while learning, False while acting.
        x = nn.Dense(self.width)(x)
        for _ in range(self.blocks):
            inner = nn.relu(nn.Dense(self.width)(nn.LayerNorm()(x)))
            inner = nn.Dropout(0.01, deterministic=not train)(inner)
            x += nn.Dense(self.width)(inner)
        return nn.relu(x)


def main(**changes):
    torso = Residual(blocks=1)  # Its fields are flags too, as in --blocks=1.
    config = qiln.Config(env="jax/CartPole-v1", torso=torso, hidden_sizes=(), total_steps=50_000)
    result = qiln.train(config.replace(**changes))

    # A class in the script that is running has no import path, so it is passed again.
    policy = qiln.load_policy(result.run_dir, torso=torso)
    print("Values of an upright pole:", policy.q_values([0, 0, 0, 0]))


if __name__ == "__main__":
    main()
