"""PPO on CartPole. The environments are saved with the rest, in mid-episode. Kill it, and run it again."""

import argparse
from collections import deque

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical
from toy import digest

import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=100)
parser.add_argument("--horizon", type=int, default=128, help="steps of each environment between two updates")
args = parser.parse_args()
ENVIRONMENTS, DISCOUNT, DECAY, CLIP = 4, 0.99, 0.95, 0.2


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def roll_out(observation):
    """Returns the last observation, and tensors with a row for each step."""
    rows = []
    for _ in range(args.horizon):
        policy = Categorical(logits=agent["actor"](observation))
        action = policy.sample()
        following, reward, terminated, truncated, info = environments.step(action.numpy())
        rows.append((observation, action, policy.log_prob(action), reward, terminated | truncated))
        if "episode" in info:
            scores.extend(info["episode"]["r"][info["_episode"]].tolist())
        observation = torch.as_tensor(following)
    return observation, [torch.stack([torch.as_tensor(it) for it in column]) for column in zip(*rows)]


@torch.no_grad()
def estimate(observations, rewards, ends, last):
    """Generalized advantages, and the returns that they imply."""
    values = agent["critic"](torch.cat([observations, last[None]])).squeeze(-1)
    advantages = torch.zeros_like(values)
    for step in reversed(range(args.horizon)):
        following = DISCOUNT * ~ends[step] * (values[step + 1] + DECAY * advantages[step + 1])
        advantages[step] = rewards[step] + following - values[step]
    return advantages[:-1], (advantages + values)[:-1]


def learn(observations, actions, old_log_probs, advantages, returns):
    policy = Categorical(logits=agent["actor"](observations))
    ratio = (policy.log_prob(actions) - old_log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    error = nn.functional.mse_loss(agent["critic"](observations).squeeze(-1), returns)
    optimizer.zero_grad()
    (0.5 * error - gain - 0.01 * policy.entropy().mean()).backward()
    optimizer.step()


torch.manual_seed(0)
makers = [lambda: gym.make("CartPole-v1")] * ENVIRONMENTS
environments = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
environments = gym.wrappers.vector.RecordEpisodeStatistics(environments)
agent = nn.ModuleDict({"actor": network(2), "critic": network(1)})
optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
observation, scores = torch.as_tensor(environments.reset(seed=0)[0]), deque([0.0], maxlen=20)

with resumable.Run("runs/cartpole", every="2s"):  # added
    for update in resumable.loop(range(args.updates), "update"):  # wrapped
        observation, (observations, actions, log_probs, rewards, ends) = roll_out(observation)
        columns = observations, actions, log_probs, *estimate(observations, rewards, ends, observation)
        for _ in range(4):
            for batch in torch.randperm(args.horizon * ENVIRONMENTS).chunk(4):
                learn(*(column.flatten(0, 1)[batch] for column in columns))
        resumable.show(score=sum(scores) / len(scores))

print(f"result: mean score {sum(scores) / len(scores)!r}, weights {digest(agent)}")
