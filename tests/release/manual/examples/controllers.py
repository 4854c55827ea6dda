"""Hand-written controllers, to record demonstrations from.

qiln record --env=CartPole-v1 --policy=examples.controllers:cartpole --episodes=10 --out=demos
qiln train --env=CartPole-v1 --agent=sqil --data=demos --total_steps=40k
"""


def cartpole(observation):
    """Pushes the cart under the pole, and leans the pole toward the middle of the track."""
    position, speed, angle, turning = observation
    return int(angle + 0.3 * turning + 0.02 * position + 0.08 * speed > 0)


def mountain_car(observation):
    """Swings with the car's motion. From a standstill left of the valley, it starts rightward."""
    position, speed = observation
    if speed == 0:
        return 2 if position < -0.48 else 0
    is_high_enough = position < -0.9 and speed > -0.04
    return 2 if speed > 0 or is_high_enough else 0
