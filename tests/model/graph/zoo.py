"""Models as people ordinarily write them. Each must travel. The fuzz target starts from these too."""

import math
from collections import OrderedDict
from functools import lru_cache
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

ZOO = {}  # name: (make the model, make its inputs for a batch size)
SHIFT = torch.linspace(-1, 1, 4)


def floats(*shape, dtype=torch.float32):
    return lambda batch: (torch.randn(batch, *shape).to(dtype),)


def tokens(batch):
    ids = torch.randint(1, 11, (batch, 3 + batch))
    ids[0, -1] = 0  # padding
    return (ids,)


def sequences(batch):
    return (torch.randn(batch, 3 + batch, 8),)


def travels(inputs):
    def register(make):
        ZOO[make.__name__] = (make, inputs)
        return make

    return register


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)


@travels(floats(1, 10, 10))
class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 3, 3, padding="same", padding_mode="reflect")
        self.conv2 = nn.Conv2d(3, 4, 3, bias=False)
        self.drop = nn.Dropout2d(0.25)
        self.fc1 = nn.Linear(np.prod([4, 3, 3]), 5)

    def forward(self, x):
        x = (x - 0.1307) / 0.3081
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = self.drop(self.conv2(x))
        x = F.dropout(x.view(x.size(0), -1), 0.3, training=self.training)
        return F.log_softmax(self.fc1(x), dim=1)


@travels(floats(2, 2))
def sequential():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.PReLU(), nn.Dropout(), nn.Linear(6, 2)
    )


@travels(floats(4))
def named_sequential():
    return nn.Sequential(OrderedDict([("first layer", nn.Linear(4, 4)), ("é", Aliases())]))


@travels(floats(4))
def bare_linear():
    return nn.Linear(4, 2)


@travels(sequences)
def bare_lstm():
    return nn.LSTM(8, 4, 2, batch_first=True, proj_size=2)


@travels(floats(4))
class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.heads = nn.ModuleDict({"b": nn.Linear(4, 1), "a": nn.Linear(4, 2)})
        self.gains = nn.ParameterList(nn.Parameter(torch.randn(4)) for _ in range(2))
        self.shifts = nn.ParameterDict({"only": nn.Parameter(torch.randn(4))})
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.tail = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        for layer, gain in zip(self.layers[1:], self.gains, strict=True):
            x = layer(x) * gain
        x = self.tail[:-1](self.layers[0](x)) * self.scale + self.shifts["only"]
        return {name: head(x) for name, head in self.heads.items()}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)
        self.bn = nn.BatchNorm2d(2, momentum=None)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None

    def forward(self, x):
        identity = x if self.downsample is None else self.downsample(x)
        out = self.conv(self.relu(self.bn(self.conv(x))))
        out += identity
        return self.relu(out)


@travels(floats(2, 5, 5))
def resnet():
    shared = Residual()
    return nn.Sequential(shared, Residual(), shared, nn.AdaptiveAvgPool2d((1, None)), nn.Flatten())


@travels(floats(1, 5, 6, 7))
class UNet3d(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv3d(1, 2, 3, padding=1), nn.InstanceNorm3d(2, affine=True), nn.LeakyReLU()
        )
        self.pool = nn.MaxPool3d(2)
        self.middle = nn.Sequential(nn.Conv3d(2, 4, 1), nn.GroupNorm(2, 4), nn.BatchNorm3d(4))
        self.up = nn.ConvTranspose3d(4, 2, 2, stride=2)
        self.out = nn.Conv3d(8, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(self.pool(skip))
        resized = F.interpolate(low, size=skip.shape[2:], mode="trilinear", align_corners=False)
        up = self.up(low)
        dz, dx = skip.size()[2] - up.size()[2], skip.size(4) - up.size(4)
        up = F.pad(up, [dx // 2, dx - dx // 2, 0, 0, dz // 2, dz - dz // 2])
        return self.out(torch.cat([skip, resized, up], dim=1))


@travels(sequences)
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 3, num_layers=2, batch_first=True, dropout=0.2, bidirectional=True)
        self.gru = nn.GRU(6, 4, batch_first=True, bias=False)
        self.rnn = nn.RNN(4, 4, nonlinearity="relu", batch_first=True)
        self.cell = nn.LSTMCell(4, 4)

    def forward(self, x):
        self.lstm.flatten_parameters()
        h0 = torch.zeros(4, x.size(0), 3).to(x.device)
        c0 = torch.zeros(4, x.size(0), 3, device=x.device).requires_grad_()
        out, (h, c) = self.lstm(x, (h0, c0.detach()))
        out, _ = self.gru(out)
        out = self.rnn(out)[0]
        last, _ = self.cell(out[:, -1, :])
        return last, [h[-1], c]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pe", torch.randn(1, 20, 8), persistent=False)

    def forward(self, x):
        return x + self.pe[:, : x.size(1)]


@travels(tokens)
class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8, padding_idx=0)
        self.positions = Positions()
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)
        self.encoder.layers[1].dropout.p = 0.4
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask=None):
        if mask is None:
            mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1), device=ids.device)
        x = self.positions(self.embed(ids) * math.sqrt(8))
        return self.head(self.encoder(x, mask=mask, is_causal=True))


@travels(tokens)
class PaddedClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.randn(11, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation=nn.GELU(), batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, ids):
        padding = ids == 0
        x = self.encoder(self.embed(ids), src_key_padding_mask=padding)
        keep = (~padding).unsqueeze(-1).float()
        return (x * keep).sum(1) / keep.sum(1).clamp(min=1)


@travels(lambda batch: sequences(batch) + sequences(batch))
class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.1, add_bias_kv=True, batch_first=True)
        self.narrow = nn.MultiheadAttention(8, 2, kdim=4, vdim=4, bias=False, batch_first=True)

    def forward(self, source, target):
        t = target.size(1)
        mask = torch.triu(torch.full((t, t), float("-inf")), diagonal=1)
        x = self.transformer(source, target, tgt_mask=mask)
        x, weights = self.attention(x, source, source)
        x, nothing = self.narrow(x, source[..., :4], source[..., 4:], need_weights=False)
        return x, weights, nothing is None


@travels(sequences)
class HandWrittenAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.register_buffer("causal", torch.tril(torch.ones(20, 20)).view(1, 1, 20, 20))

    def forward(self, x):
        x = torch.cat((self.token.expand(x.shape[0], -1, -1), x), dim=1)
        b, t, c = x.shape
        assert t <= 20, f"{t} is too long"
        q, k, v = self.qkv(x).split(8, dim=2)
        q, k, v = (part.view(b, t, 2, c // 2).transpose(1, 2) for part in (q, k, v))
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.causal[:, :, :t, :t] == 0, float("-inf"))
        first = (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(b, t, c)
        q, k, v = [part.view(*part.shape[:-1], 2, 4) for part in self.qkv(first).chunk(3, dim=-1)]
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(q.size(-1)) / sqrt(c) * c**-0.5
        scores = scores.masked_fill(scores < 0, torch.finfo(scores.dtype).min)
        fused = F.scaled_dot_product_attention(
            q, k, v, dropout_p=0.1 if self.training else 0.0, is_causal=True
        )
        return scores.softmax(-1), fused.reshape(fused.size()[:-2] + (8,))  # noqa: RUF005


@travels(floats(4))
class MixedPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.brain = nn.Linear(4, 4, dtype=torch.bfloat16)
        self.half_ = nn.Linear(4, 4).half()
        self.wide = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double()
        self.brain.bias.requires_grad = False
        self.wide[0].requires_grad_(False)

    def forward(self, x):
        x = self.brain(x.to(torch.bfloat16))
        x = self.half_(x.to(self.half_.weight.dtype))
        return self.wide(x.double()).type(torch.FloatTensor)


@travels(floats(4))
class Noise(Small):
    def forward(self, x):
        noise = torch.randn(4, 4) + torch.rand(x.size(0), 1).mean() + torch.empty(4).uniform_()
        return self.fc(x) @ noise + torch.randn_like(x) + torch.normal(0.0, 1.0, size=(4,))


@travels(floats(4))
class Aliases(Small):
    def forward(self, x):
        y = self.fc(x)
        alias, rows = y, x.size(0)
        kept = rows
        y += 1
        rows += 1
        y[:, 0] = 0
        y[:, 1:3] *= 2
        out = torch.zeros(4)
        out[1:] += alias[0, 1:]
        return alias * rows + kept + out


@travels(floats(4))
class Sizes(Small):
    def forward(self, x):
        grid = torch.arange(len(x)).unsqueeze(1) + torch.eye(x.size(0), 4) + torch.ones(*x.shape)
        y = torch.reshape(self.fc(x) + grid, (x.size(0), 2, -1))
        y = y[: min(x.size(0), 3), :, : max(1, math.ceil(x.size(0) / 4))]
        y = y + torch.tensor([x.size(0), 2.0]).sum() + math.prod(x.shape) + x.shape[1:].numel()
        return sum(y * n for n in range(self.fc.weight.size(0))), y.max(dim=1).values, np.float32(2) * y


@lru_cache
def cached_ramp(size):
    return torch.arange(size)


@travels(floats(4))
class Constants(Small):
    def __init__(self):
        super().__init__()
        self.mean = torch.randn(4)
        self.tables = {"a": [torch.randn(4)]}
        self.array = np.arange(4, dtype=np.float32)
        self.fc.register_buffer("mask", torch.rand(4) > 0.5)

    def forward(self, x):
        fresh = torch.Tensor([1, 2, 3, 4])
        fresh += x.detach().mean(0)
        x = self.fc(x - self.mean) * self.tables["a"][0] + SHIFT[:4] * self.fc.mask + fresh + cached_ramp(4)
        return SHIFT + x * torch.from_numpy(self.array) + torch.tensor(self.array) + SHIFT.shape[0]


@travels(floats(4))
class NamedDevices(Small):
    def forward(self, x):
        device = next(self.parameters()).device
        extra = torch.ones(4, device="cpu") + torch.ones(4).to(device) + torch.ones(4).to(torch.device("cpu"))
        return self.fc(x.to("cpu")).cpu() + extra + torch.ones(4)


@travels(floats(4))
class RunningMean(Small):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        y = self.fc(x)
        if self.training:
            self.steps += 1
            with torch.no_grad():
                self.mean.mul_(0.9).add_(y.mean(0), alpha=0.1)
        with torch.no_grad():
            target = self.fc(x * 2)
        return (y - self.mean) * target


@travels(floats(4))
class FrozenNorm(Small):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(4)

    def train(self, mode=True):
        super().train(mode)
        self.bn.eval()
        return self

    def forward(self, x):
        return self.bn(self.fc(x))


@travels(floats(4))
class TypeTests(Small):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4)

    def forward(self, x):
        if isinstance(x, (list, tuple)):
            x = x[0]
        out = self.gru(x)
        out = out[0] if type(out) is tuple else out
        if isinstance(out, torch.Tensor) and torch.is_tensor(x) and type(x) is torch.Tensor:
            out = out * 2
        return self.fc(out) if isinstance(self.fc.bias, nn.Parameter) and not hasattr(out, "logits") else out


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class PresetNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(4, eps=0.1)


@travels(floats(4))
def subclasses():
    return nn.Sequential(DoubledLinear(4, 4), PresetNorm())


@travels(floats(4))
class Closures(Small):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()
        self.act = F.gelu
        self.step = lambda x: self.drop(self.fc(x)) + self.training
        self.order = [self.fc, self.helper]

    def helper(self, x):
        return F.dropout(x, training=self.training)

    def forward(self, x):
        for step in (self.step, self.act, *self.order, nn.Softmax(dim=1)):
            x = step(x)
        return x


@travels(lambda batch: ({"a": torch.randn(batch, 4), "b": torch.randn(batch, 4)},))
class DictInput(Small):
    def forward(self, batch):
        return self.fc(batch["a"]) + batch["b"]
