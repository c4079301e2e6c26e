"""PPO on a pendulum. With `faulty`, the sensors drop out once, and the features divide by 0."""

import sys

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import FlattenExtractor


class Sensors(gymnasium.ObservationWrapper):
    readings = 0

    def observation(self, observation):
        self.readings += 1
        return observation * (self.readings != 100 or "faulty" not in sys.argv)


class UnitFeatures(FlattenExtractor):
    def forward(self, observations):
        return observations / observations.norm(dim=1, keepdim=True)  # culprit


features = {"features_extractor_class": UnitFeatures, "net_arch": [8]}
environment = Sensors(gymnasium.make("Pendulum-v1"))
agent = PPO("MlpPolicy", environment, n_steps=64, n_epochs=2, policy_kwargs=features, seed=0)
agent.learn(192)
print([one.tolist() for one in agent.policy.parameters()])
