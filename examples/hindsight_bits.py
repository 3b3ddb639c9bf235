"""Learn to flip bits until they match a goal, with hindsight goals and without.

    python -m examples.hindsight_bits

Only the goal is rewarded, and of 2^BITS states chance hardly ever meets it. With hindsight, most
sampled steps get a goal that their episode did reach later.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from tritonops.data import ReplayBuffer

BITS, ENVS, UPDATES, BATCH_SIZE, GAMMA, EPSILON = 12, 32, 20, 256, 0.9, 0.2


@torch.no_grad()
def play(network: nn.Module, envs: int, buffer: ReplayBuffer | None = None) -> float:
    """An episode in each environment. Returns the share that reached its goal."""
    device = next(network.parameters()).device
    state, goal = torch.randint(2, (2, envs, BITS), device=device).float()
    running = torch.ones(envs, dtype=torch.bool, device=device)
    for step in range(BITS):
        action = values(network, state, goal).argmax(1)
        if buffer is not None:
            greedy = torch.rand(envs, device=device) > EPSILON
            action = action.where(greedy, torch.randint_like(action, BITS))
        after = (state + F.one_hot(action, BITS)) % 2
        reached, over = (after == goal).all(1), torch.full_like(running, step == BITS - 1)
        if buffer is not None:
            buffer.add(
                state, action, reached, after, reached, over, keep=running, extras={"goal": goal}
            )
        state, running = after, running & ~reached
    return 1 - running.float().mean().item()


def values(network: nn.Module, state: Tensor, goal: Tensor) -> Tensor:
    return network(torch.cat([state, goal], 1) * 2 - 1)


def train(rounds: int, hindsight: float, device: str) -> float:
    """`hindsight` is the share of steps that get a new goal."""
    network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), 4e-3)
    buffer = ReplayBuffer(50_000, num_envs=ENVS)
    for _ in trange(rounds, desc=f"hindsight {hindsight:.0%}"):
        play(network, ENVS, buffer)
        target = copy.deepcopy(network).requires_grad_(False)
        for _ in range(UPDATES):
            batch = buffer.sample(BATCH_SIZE)
            achieved = buffer.read(buffer.future_keys(batch.key, BITS)).next_obs
            replaced = torch.rand(BATCH_SIZE, 1, device=device) < hindsight
            goal = achieved.where(replaced, batch.extras["goal"])
            reached = (batch.next_obs == goal).all(1)
            later = GAMMA * values(target, batch.next_obs, goal).amax(1).clamp(0, 1)
            chosen = values(network, batch.obs, goal).gather(1, batch.action[:, None])[:, 0]
            optimizer.zero_grad()
            F.mse_loss(chosen, later.masked_fill(reached, 1)).backward()
            optimizer.step()
    return play(network, 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name, hindsight in (("Plain replay", 0.0), ("Hindsight", 0.8)):
        torch.manual_seed(args.seed)
        print(
            f"{name} reaches {train(args.rounds, hindsight, args.device):.1%} of 1,000 new goals."
        )


if __name__ == "__main__":
    main()
