"""GPT-2 in PyTorch, twice. Each maps tokens [rows, length + 1] to the mean loss, so that the loss is compiled too."""

import math

import torch
from torch import nn
from torch.nn import functional

from jaxgpt.config import ModelConfig


def padded_vocabulary(model: ModelConfig) -> int:
    """GPU matmuls are much slower on an odd size such as 50,257, and jaxgpt pads too."""
    return -(-model.vocab_size // model.make_vocab_size_divisible_by) * model.make_vocab_size_divisible_by


class Block(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.heads, self.attention_dropout = model.num_attention_heads, model.attention_dropout
        hidden, wide = model.hidden_size, model.ffn_hidden_size
        self.attention_norm = nn.LayerNorm(hidden, model.norm_epsilon)
        self.qkv, self.output = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.mlp_norm = nn.LayerNorm(hidden, model.norm_epsilon)
        self.up, self.down = nn.Linear(hidden, wide), nn.Linear(wide, hidden)
        self.drop = nn.Dropout(model.hidden_dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.attention_dropout, is_causal=True)
        x = x + self.drop(self.output(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class Lean(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(padded_vocabulary(model), model.hidden_size)
        self.positions = nn.Embedding(model.max_position_embeddings, model.hidden_size)
        self.drop = nn.Dropout(model.hidden_dropout)
        self.layers = nn.Sequential(*(Block(model) for _ in range(model.num_layers)))
        self.norm = nn.LayerNorm(model.hidden_size, model.norm_epsilon)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim > 1:
                shrink = math.sqrt(2 * model.num_layers) if name.endswith(("output.weight", "down.weight")) else 1
                nn.init.normal_(parameter, std=model.init_method_std / shrink)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.drop(self.tokens(tokens[:, :-1]) + self.positions.weight[: tokens.shape[1] - 1])
        return self.score(self.layers(x), tokens)

    def score(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return _loss(functional.linear(self.norm(x), self.tokens.weight), tokens)


class Transformers(nn.Module):
    def __init__(self, model: ModelConfig) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = GPT2Config(
            vocab_size=padded_vocabulary(model),
            n_positions=model.max_position_embeddings,
            n_embd=model.hidden_size,
            n_layer=model.num_layers,
            n_head=model.num_attention_heads,
            n_inner=model.ffn_hidden_size,
            activation_function="gelu_pytorch_tanh",  # one kernel, where the default is several
            embd_pdrop=model.hidden_dropout,
            resid_pdrop=model.hidden_dropout,
            attn_pdrop=model.attention_dropout,
            layer_norm_epsilon=model.norm_epsilon,
            initializer_range=model.init_method_std,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
            attn_implementation="sdpa",
        )
        self.gpt = GPT2LMHeadModel(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return _loss(self.gpt(input_ids=tokens[:, :-1]).logits, tokens)


def _loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


MODELS = {"lean": Lean, "transformers": Transformers}
