"""The networks of the mini-batch tasks that `nn.Sequential` alone cannot express."""

import torch
from torch import nn


class Sine(nn.Module):
    def forward(self, x):
        return torch.sin(30 * x)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width, head_count):
        super().__init__()
        self.head_count = head_count
        self.qkv_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output_projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.qkv_projection(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output_projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary_size, context_length, width):
        super().__init__()
        self.token_embedding, self.position_embedding = (
            nn.Embedding(vocabulary_size, width),
            nn.Embedding(context_length, width),
        )
        self.body = nn.Sequential(
            TransformerBlock(width, 2),
            TransformerBlock(width, 2),
            nn.LayerNorm(width),
            nn.Linear(width, vocabulary_size),
        )

    def forward(self, tokens):
        return self.body(self.token_embedding(tokens) + self.position_embedding.weight)


def build_convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.branch = nn.Sequential(
            build_convolution(channels, channels), nn.ReLU(), build_convolution(channels, channels)
        )

    def forward(self, x):
        return (x + self.branch(x)).relu()


class Recurrent(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(inputs, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Factorisation(nn.Module):
    def __init__(self, rows, columns, rank):
        super().__init__()
        self.rows, self.columns = nn.Embedding(rows, rank), nn.Embedding(columns, rank)

    def forward(self, pairs):
        return (self.rows(pairs[:, 0]) * self.columns(pairs[:, 1])).sum(1, keepdim=True)
