"""Qwen3.5's MTP head, made of transformers' own layers and joined as in vLLM's `qwen3_5_mtp.py`."""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from heads.overfitting import train


class Mtp(torch.nn.Module):
    def __init__(self, target, folder):
        """It has the weights of the checkpoint in `folder`, of which `target` is transformers' model."""
        super().__init__()
        config, self.file = copy.deepcopy(target.config.text_config), folder / "model.safetensors"
        config.layer_types, width = ["full_attention"], config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (Qwen3_5RMSNorm(width) for _ in range(3))
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([Qwen3_5DecoderLayer(config, 0)])
        self.load_state_dict({name[4:]: each for name, each in load_file(self.file).items() if name.startswith("mtp.")})
        vars(self)["target"] = target  # It is not one of the head's modules.

    def save(self):
        tensors = {name: each.clone() for name, each in load_file(self.file).items()}
        save_file(
            tensors | {f"mtp.{name}": each for name, each in self.state_dict().items()}, self.file, {"format": "pt"}
        )

    def states(self, tokens):
        return self.target.model.language_model(input_ids=torch.tensor([tokens])).last_hidden_state[0]

    def forward(self, tokens, states, steps):
        """Row i of step s predicts token i + s + 2. It sees the first step's rows up to i, and its own later ones."""
        decoder, count = self.target.model.language_model, len(tokens) - steps
        tokens, rows, features, logits = torch.tensor(tokens), [], states[:count], []
        for step in range(steps):
            embedded = self.pre_fc_norm_embedding(decoder.embed_tokens(tokens[1 + step :][:count]))
            rows.append(self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(features)], dim=1)))
            index, stage = torch.arange(count).repeat(step + 1), torch.arange(step + 1).repeat_interleave(count)
            visible = torch.where(
                stage == 0, index <= index[:, None], (index == index[:, None]) & (stage <= stage[:, None])
            )
            rope = decoder.rotary_emb(states, (index + stage)[None, None])
            result = self.layers[0](torch.cat(rows)[None], rope, torch.where(visible, 0, -torch.inf)[None, None])
            features = self.norm(result[0, -count:])
            logits.append(self.target.lm_head(features))
        return logits

    def overfit(self, texts, updates):
        """On the last tokens of each text, which are the target's answer to its first `start`."""

        def loss_on(start, tokens):
            states, wanted = self.states(tokens), torch.tensor(tokens)
            return lambda: sum(
                torch.nn.functional.cross_entropy(
                    logits[start - 1 :], wanted[start + 1 + step :][: len(logits) - start + 1]
                )
                for step, logits in enumerate(self(tokens[:-1], states, 3))
            )

        train(list(self.parameters()), [loss_on(*text) for text in texts], updates, rate=0.01)
        self.save()
