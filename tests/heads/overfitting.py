"""What the scripts share that overfit a head with plain PyTorch."""

import torch


def train(weights, losses, updates, rate):
    """Each of `losses` computes the loss on one text, and they take turns."""
    optimizer = torch.optim.AdamW(weights, lr=rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=updates, pct_start=0.05)
    for update in range(updates):
        losses[update % len(losses)]().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def rounds(text, drafted):
    """The text's tokens, each position at which a round can start, and the tokens from there to its last draft."""
    tokens = torch.tensor(text["prompt"] + text["answer"])
    anchors = torch.arange(len(text["prompt"]), len(tokens) - drafted)
    return tokens, anchors, tokens[anchors[:, None] + torch.arange(drafted + 1)]
