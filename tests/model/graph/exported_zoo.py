"""Small models that the tracer refuses and export takes. Each has inputs of some rows and length."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from secagg_fl.model.graph import Arguments


class Attention(nn.Module):
    """As Hugging Face writes them: optional arguments, tests of shapes, a dict, and the loss inside."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8, padding_idx=0), nn.Embedding(16, 8)
        self.mix, self.norm, self.head = nn.Linear(8, 24), nn.LayerNorm(8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("order", torch.arange(16), persistent=False)

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        if input_ids.dim() != 2:
            raise ValueError("give a batch")
        rows, length = input_ids.shape
        x = self.words(input_ids) + self.places(self.order[:length])
        mask = torch.ones(length, length, dtype=torch.bool, device=x.device).tril()
        if attention_mask is not None:
            mask = mask & attention_mask[:, None, None].bool()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            scale = self.mix.weight.float() @ self.mix.weight.float().T
        q, k, v = self.mix(x).view(rows, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.1 * self.training)
        logits = self.head(self.norm(x + scale.trace() * mixed.transpose(1, 2).reshape(rows, length, 8)))
        if labels is None:
            return {"logits": logits}
        return {
            "loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
            "logits": logits,
        }


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm, self.up = nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Conv2d(5, 3, 1)
        self.down.register_forward_hook(lambda _layer, _inputs, output: output.tanh())

    def forward(self, x):
        if x.shape[-1] % 2:
            x = -x
        small = self.norm(self.down(x))
        return self.up(torch.cat([x, F.interpolate(small, x.shape[2:], mode="bilinear")], 1))


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out = parametrizations.spectral_norm(nn.Linear(5, 6)), nn.Linear(3, 3)
        self.out = parametrizations.weight_norm(self.out)

    def forward(self, x):
        mean, spread = self.fc(x).chunk(2, 1)
        start = torch.tensor([1.0, 2.0, 3.0])
        start += mean.detach().mean(0)
        return self.out(torch.distributions.Normal(mean, spread.exp()).rsample()), [mean + start]


def tokens(rows, length=6):
    ids, mask = torch.randint(1, 20, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    mask[0, -2:] = 0
    return ids, mask, ids.where(mask > 0, -100)


EXPORTED = {
    "attention": (Attention, tokens),
    "pictures": (Pictures, lambda rows, length=6: (torch.randn(rows, 1, 8, 2 * length),)),
    "sampling": (Sampling, lambda rows, length=6: (torch.randn(rows, 5),)),
}


def example_of(inputs):
    names = ["x"] if len(inputs) == 1 else ["input_ids", "attention_mask", "labels"]
    return Arguments(dict(zip(names, inputs, strict=True)), len(inputs), (*names, None, None)[2])
