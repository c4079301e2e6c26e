"""Training scripts that know nothing of pystate. Each line on stdin makes one take a turn."""

import gc
import sys
import time

import torch
from torch import nn


def llama():
    """It is the launch-bound Llama, with clipping."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=32, vocab_size=64, use_cache=False, **sizes)
    model, ids = LlamaForCausalLM(config).train(), torch.randint(2, 64, (1, 8))
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-6, fused=True)

    def turn():
        model(input_ids=ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, turn


def ppo():
    """A turn is one rollout of 2,048 actions, and the 320 updates on it."""
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    return agent.policy, lambda: agent.learn(2048, reset_num_timesteps=False)


def actions():
    """A turn samples 256 actions, and makes one update."""
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    policy = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)

    def turn():
        for _ in range(256):
            with torch.no_grad():
                torch.distributions.Categorical(logits=policy(torch.randn(1, 4))).sample().item()
        policy(torch.randn(64, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return policy, turn


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, take_turn = globals()[sys.argv[1]]()
    for turn, _ in enumerate(sys.stdin):
        if turn == 1:
            gc.collect()  # Otherwise either side might pay for the garbage of its imports.
        start = time.perf_counter()
        take_turn()
        print(time.perf_counter() - start, flush=True)
    print(sum(weight.double().sum().item() for weight in model.parameters()))
