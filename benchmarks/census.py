"""Real architectures at small sizes, with random weights, and a batch for each as a site would give it."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn

VOCABULARY = 120


class Entry(NamedTuple):
    library: str
    build: Callable  # given the library
    batch: Callable  # given the rows, and whether it is to be of another size. It gives forward's arguments
    refused_for: str = ""
    has_one_size: bool = False  # though the original takes others


def pictures(side, channels=3, axes=2, name="x", is_fixed=False):
    def batch(rows, other):
        return {name: torch.randn(rows, channels, *[side * 2 if other and not is_fixed else side] * axes)}

    return batch


def sentences(rows, other):
    ids = torch.randint(5, VOCABULARY, (rows, 19 if other else 10))
    lengths = ids.shape[1] - torch.arange(rows)
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}


def with_decoder(batch):
    return lambda rows, other: (
        batch(rows, other) | {"decoder_input_ids": sentences(rows, other)["input_ids"][:, 3:]}
    )


def vectors(rows, _other):
    return {"input": torch.randn(rows, 12)}


class Recurrent(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.packs, self.words = packs, nn.Embedding(VOCABULARY, 6)
        self.lstm, self.head = nn.LSTM(6, 10, batch_first=True), nn.Linear(10, 3)

    def forward(self, input_ids, attention_mask):
        words = self.words(input_ids)
        if self.packs:
            words = rnn.pack_padded_sequence(words, attention_mask.sum(1), batch_first=True)
        _, (hidden, _) = self.lstm(words)
        return self.head(hidden[0])


class Variational(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.mean, self.spread, self.decode = (
            draw,
            nn.Linear(12, 3),
            nn.Linear(12, 3),
            nn.Linear(3, 12),
        )

    def forward(self, input):
        mean, spread = self.mean(input), self.spread(input).exp()
        return self.decode(self.draw(mean, spread)), mean, spread


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        return features.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg()


class Adversarial(nn.Sequential):
    def forward(self, input):
        return self[1](Reversal.apply(self[0](input)))


class Detector(nn.Module):
    """Torchvision's detectors take lists."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, boxes):
        targets = [{"boxes": some, "labels": torch.ones(1, dtype=torch.long)} for some in boxes]
        return self.net(x.unbind(), targets)


def _detector(models):
    build = models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    return Detector(build(weights_backbone=None, num_classes=2, min_size=64, max_size=64))


def _boxes(rows, _other):
    return {"x": torch.rand(rows, 3, 64, 64), "boxes": torch.tensor([8.0, 8, 30, 50]).expand(rows, 1, 4)}


def _convnext(models):
    block = models.convnext.CNBlockConfig
    return models.ConvNeXt([block(8, 16, 1), block(16, None, 2)], stochastic_depth_prob=0.1, num_classes=5)


def _llama(hf):
    adapters = import_module("peft").LoraConfig(task_type="CAUSAL_LM", r=4)
    return import_module("peft").get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**_SMALL)), adapters)


def _whisper(hf):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    keys = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    keys |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY, d_model=16, num_mel_bins=6, max_source_positions=12, **keys
    )
    return hf.WhisperForConditionalGeneration(config)


def _normalised(norm):
    return lambda _: nn.Sequential(norm(nn.Linear(12, 6)), nn.Tanh(), nn.Linear(6, 3))


_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL |= {"intermediate_size": 24}
_TV, _MONAI, _HF = "torchvision.models", "monai.networks.nets", "transformers"
_FIVE, _VOLUMES = {"num_classes": 5}, pictures(16, 1, 3)

MODELS = {
    "torchvision ResNet-18": Entry(_TV, lambda m: m.resnet18(**_FIVE), pictures(64)),
    "torchvision DenseNet": Entry(_TV, lambda m: m.DenseNet(4, (2, 3), 8, **_FIVE), pictures(32)),
    "torchvision EfficientNet-B0": Entry(_TV, lambda m: m.efficientnet_b0(**_FIVE), pictures(64)),
    "torchvision MobileNetV3": Entry(_TV, lambda m: m.mobilenet_v3_small(**_FIVE), pictures(64)),
    "torchvision ConvNeXt": Entry(_TV, _convnext, pictures(32)),
    "torchvision ViT": Entry(
        _TV, lambda m: m.VisionTransformer(32, 8, 2, 2, 16, 24, **_FIVE), pictures(32, is_fixed=True)
    ),
    "torchvision Swin": Entry(
        _TV, lambda m: m.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], **_FIVE), pictures(64), "", True
    ),
    "torchvision LR-ASPP": Entry(
        _TV,
        lambda m: m.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, **_FIVE),
        pictures(64, name="input"),
    ),
    "torchvision Faster R-CNN": Entry(_TV, _detector, _boxes, "autograd.Function"),
    "timm ResNet": Entry("timm", lambda m: m.create_model("resnet10t", **_FIVE), pictures(64)),
    "timm EfficientNet": Entry(
        "timm", lambda m: m.create_model("test_efficientnet", drop_path_rate=0.1, **_FIVE), pictures(64)
    ),
    "timm ConvNeXt": Entry("timm", lambda m: m.create_model("test_convnext", **_FIVE), pictures(64)),
    "timm ViT": Entry(
        "timm", lambda m: m.create_model("test_vit", img_size=32, **_FIVE), pictures(32, is_fixed=True)
    ),
    "MONAI UNet, 3D": Entry(_MONAI, lambda m: m.UNet(3, 1, 3, (4, 8, 16), (2, 2), num_res_units=2), _VOLUMES),
    "MONAI SegResNet": Entry(
        _MONAI, lambda m: m.SegResNet(3, 8, 1, 3, blocks_down=(1, 2), blocks_up=(1,)), _VOLUMES
    ),
    "MONAI DenseNet": Entry(_MONAI, lambda m: m.DenseNet(2, 1, 3, 8, 4, (2, 3)), pictures(32, 1)),
    "MONAI UNETR": Entry(_MONAI, lambda m: m.UNETR(1, 3, 32, 4, 24, 24, 2), pictures(32, 1, 3, "x_in", True)),
    "MONAI DynUNet": Entry(
        _MONAI, lambda m: m.DynUNet(3, 1, 3, [3, 3, 3], [1, 2, 2], [2, 2], [4, 8, 8]), _VOLUMES
    ),
    "Hugging Face BERT": Entry(
        _HF, lambda m: m.BertForSequenceClassification(m.BertConfig(**_SMALL)), sentences
    ),
    "Hugging Face GPT-2": Entry(
        _HF,
        lambda m: m.GPT2LMHeadModel(m.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2)),
        sentences,
    ),
    "Hugging Face Llama with LoRA": Entry(_HF, _llama, sentences),
    "Hugging Face T5": Entry(
        _HF,
        lambda m: m.T5ForConditionalGeneration(
            m.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
        ),
        with_decoder(sentences),
    ),
    "Hugging Face Whisper": Entry(
        _HF, _whisper, with_decoder(lambda rows, _: {"input_features": torch.randn(rows, 6, 24)})
    ),
    "Hugging Face ViT": Entry(
        _HF,
        lambda m: m.ViTForImageClassification(m.ViTConfig(image_size=32, patch_size=8, **_SMALL)),
        pictures(32, name="pixel_values", is_fixed=True),
    ),
    "LSTM, padded": Entry("torch", lambda _: Recurrent(packs=False), sentences),
    "LSTM, packed": Entry("torch", lambda _: Recurrent(packs=True), sentences, "packs sequences"),
    "VAE with randn_like": Entry(
        "torch", lambda _: Variational(lambda m, s: m + s * torch.randn_like(s)), vectors
    ),
    "VAE with distributions": Entry(
        "torch", lambda _: Variational(lambda m, s: torch.distributions.Normal(m, s).rsample()), vectors
    ),
    "weight_norm": Entry("torch", _normalised(parametrizations.weight_norm), vectors),
    "spectral_norm": Entry("torch", _normalised(parametrizations.spectral_norm), vectors),
    "Gradient reversal": Entry(
        "torch", lambda _: Adversarial(nn.Linear(12, 6), nn.Linear(6, 2)), vectors, "autograd.Function"
    ),
}
