"""Every allowed layer, with settings away from their defaults."""

import pytest
import torch
from torch import nn

from secagg_fl.model.graph.layers import LAYERS
from tests.model.graph.helpers import send

ARGUMENTS = {
    "Conv": (4, 2, 3, 2, 1, 2, 2, False, "circular"),
    "ConvTranspose": (4, 2, 3, 2, 1, 1, 2, False, 2),
    **dict.fromkeys(["BatchNorm", "InstanceNorm"], (4, 0.1, 0.2, False, False)),
    "MaxPool": (3, 2, 1, 2, True, True),
    "AvgPool": (3, 2, 1, True, False),
    **dict.fromkeys(["MaxUnpool", "LPPool", "ConstantPad", "Threshold", "Flatten", "GroupNorm"], (2, 4)),
    **dict.fromkeys(
        ["Linear", "NonDynamicallyQuantizableLinear", "RNNCell", "LSTMCell", "GRUCell"], (2, 3, False)
    ),
    **dict.fromkeys(["RNN", "LSTM", "GRU", "Bilinear"], (2, 3, 2)),
    **dict.fromkeys(
        ["Dropout", "AlphaDropout", "FeatureAlphaDropout", "ELU", "CELU", "LeakyReLU"], (0.3, True)
    ),
    **dict.fromkeys(
        ["AdaptiveAvgPool", "AdaptiveMaxPool", "ZeroPad", "ReflectionPad", "ReplicationPad"], (2,)
    ),
    **dict.fromkeys(
        ["CircularPad", "PixelShuffle", "PixelUnshuffle", "ChannelShuffle", "PReLU", "Unfold"], (2,)
    ),
    **dict.fromkeys(
        ["LocalResponseNorm", "UpsamplingNearest", "UpsamplingBilinear", "RMSNorm", "Softmax"], (2,)
    ),
    **dict.fromkeys(
        ["TransformerEncoderLayer", "TransformerDecoderLayer"], (4, 2, 8, 0.2, "gelu", 0.1, True)
    ),
    "Softmax2d": (),
    "PairwiseDistance": (1, 0.1, True),
    "Embedding": (5, 2, -1, 1.0, 1.0, True),
    "EmbeddingBag": (5, 2, 1.0),
    "LayerNorm": ([2, 3], 0.1, True, False),
    "Unflatten": (1, (2, 2)),
    "Fold": ((4, 4), 2),
    "Upsample": (None, (2, 3), "bilinear", True),
    "GELU": ("tanh",),
    "Hardtanh": (-2, 3),
    "MultiheadAttention": (4, 2, 0.1, False, True, True),
    "TransformerEncoder": (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
    "TransformerDecoder": (nn.TransformerDecoderLayer(4, 2, 8, bias=False), 2),
    "Transformer": (4, 2, 1, 1, 8, 0.2, "gelu", None, None, 0.1, True),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_arrives_with_its_class_and_settings(kind):
    family = kind[:-2] if kind[-2:] in ("1d", "2d", "3d") else kind
    original = LAYERS[kind](*ARGUMENTS.get(kind, ARGUMENTS.get(family, ())))
    rebuilt = send(original)
    assert type(rebuilt) is type(original)
    assert repr(rebuilt) == repr(original)
    torch.testing.assert_close(rebuilt.state_dict(), original.state_dict())
