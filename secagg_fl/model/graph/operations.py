"""Every function, tensor method and attribute that a traced graph may name.

Left out on purpose: whatever reaches files, raw memory (as_strided, set_, resize_, data_ptr), global state
(seeds, defaults), the autograd engine (backward, hooks) or a Python callable (apply_, map_).
"""

import math
import operator
from collections.abc import Callable, Container, Sized
from functools import partial
from typing import Any

import torch

from secagg_fl.model.graph import guarded
from secagg_fl.model.graph.schema import Node, SiteDevice, quoted, require

# Allowed as `torch.name`, `Tensor.name` and `Tensor.name_`, wherever torch has that form.
_TENSOR_OPERATIONS = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh ceil clamp clamp_max
    clamp_min clip conj copysign cos cosh deg2rad digamma div divide erf erfc erfinv exp exp2 expm1 floor
    floor_divide fmod frac hypot lerp lgamma log log10 log1p log2 logaddexp logit maximum minimum mul multiply
    nan_to_num neg negative pow rad2deg reciprocal relu remainder round rsqrt sigmoid sign sgn sin sinc sinh
    sqrt square sub subtract tan tanh true_divide trunc xlogy
    eq ne lt le gt ge equal allclose isclose isfinite isinf isnan isin where
    logical_and logical_not logical_or logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor
    all any amax amin aminmax argmax argmin argsort count_nonzero cummax cummin cumprod cumsum diff dist
    kthvalue log_softmax logcumsumexp logsumexp max mean median min nanmean nansum norm prod quantile renorm
    softmax sort std std_mean sum topk unique var var_mean bincount bucketize searchsorted
    addbmm addmm addmv baddbmm bmm cdist cross det dot einsum inner inverse kron logdet matmul mm mv outer
    tensordot trace tril triu diag diag_embed diagonal fill_diagonal
    broadcast_tensors broadcast_to cat chunk clone column_stack concat concatenate contiguous detach dstack
    expand expand_as flatten flip fliplr flipud hstack meshgrid moveaxis movedim narrow permute ravel repeat
    repeat_interleave reshape reshape_as roll rot90 select split stack swapaxes tensor_split tile unbind
    unflatten unfold view view_as vstack
    gather index_add index_copy index_fill index_put index_select masked_fill masked_scatter masked_select
    nonzero scatter scatter_add scatter_reduce take take_along_dim
    complex polar view_as_complex view_as_real stft
    bernoulli multinomial normal poisson uniform exponential dropout
    zeros_like ones_like full_like empty_like rand_like randn_like randint_like
    new_zeros new_ones new_full new_empty new_tensor copy fill zero
    size dim ndimension numel nelement item type_as
"""
_RESHAPING = "squeeze unsqueeze t transpose"  # in place, these would change the shapes of the model's state
_METHODS_ONLY = "float double half bfloat16 long int short bool byte requires_grad_"
_FACTORIES = """
    zeros ones empty full eye arange linspace logspace rand randn randint randperm tensor as_tensor
    scalar_tensor tril_indices triu_indices hann_window hamming_window
"""
_FUNCTIONAL = """
    linear bilinear embedding one_hot scaled_dot_product_attention cosine_similarity pairwise_distance
    batch_norm instance_norm group_norm layer_norm rms_norm local_response_norm normalize
    dropout alpha_dropout feature_alpha_dropout
    celu elu elu_ gelu glu gumbel_softmax hardshrink hardsigmoid hardswish hardtanh hardtanh_ leaky_relu
    leaky_relu_ log_softmax logsigmoid mish prelu relu relu6 rrelu selu sigmoid silu softmax softmin softplus
    softshrink softsign tanh tanhshrink threshold
    pad interpolate grid_sample affine_grid pixel_shuffle pixel_unshuffle channel_shuffle fold unfold
    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div
    binary_cross_entropy binary_cross_entropy_with_logits
"""
_FUNCTIONAL_1D_2D_3D = """
    conv{} conv_transpose{} avg_pool{} max_pool{} max_pool{}_with_indices max_unpool{} lp_pool{} dropout{}
    adaptive_avg_pool{} adaptive_max_pool{} adaptive_max_pool{}_with_indices
"""
_FFT = "fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift ifftshift"
_LINALG = "norm vector_norm matrix_norm cross det inv solve cholesky"
_SPECIAL = "erf erfc expit logit expm1 log1p gammaln ndtr"
_MATH = "sqrt log log2 log10 exp pow ceil floor sin cos tan tanh"
_ATTRIBUTES = "shape dtype device ndim T mT data real imag values indices"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"

ATTRIBUTES = frozenset(_ATTRIBUTES.split())
ARITHMETIC = tuple(_ARITHMETIC.split())
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
UNARY = ("neg", "pos", "invert", "abs")
FLOAT_LIMITS = ("min", "max", "eps", "tiny")
FACTORIES = frozenset(f"torch.{name}" for name in _FACTORIES.split())


def _of(owner: object, prefix: str, names: str) -> dict[str, Callable[..., Any]]:
    return {f"{prefix}.{name}": getattr(owner, name) for name in names.split() if hasattr(owner, name)}


def _operator(name: str) -> Any:
    return getattr(operator, f"__{name}__")


def _float_limit(name: str) -> Callable[[Any], Any]:
    return lambda dtype: getattr(torch.finfo(dtype), name)


_IN_PLACE = " ".join(f"{name}_" for name in _TENSOR_OPERATIONS.split())
_DIMENSIONED = " ".join(_FUNCTIONAL_1D_2D_3D.replace("{}", f"{n}d") for n in (1, 2, 3))

# As the user's code calls them. The tracer looks a function up here to learn its name.
FUNCTIONS = {
    **_of(torch, "torch", f"{_TENSOR_OPERATIONS} {_RESHAPING} {_FACTORIES} relu_"),
    **_of(torch.nn.functional, "functional", f"{_FUNCTIONAL} {_DIMENSIONED}"),
    **_of(torch.fft, "fft", _FFT),
    **_of(torch.linalg, "linalg", _LINALG),
    **_of(torch.special, "special", _SPECIAL),
    **_of(math, "math", f"{_MATH} prod"),
}

# As a site runs them.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    **_of(torch.Tensor, "Tensor", f"{_TENSOR_OPERATIONS} {_IN_PLACE} {_RESHAPING} {_METHODS_ONLY}"),
    **{f"attribute.{name}": guarded.attribute(name) for name in ATTRIBUTES},
    **{f"finfo.{name}": _float_limit(name) for name in FLOAT_LIMITS},
    **{f"python.{name}": _operator(name) for name in (*UNARY, "getitem")},
    **{
        f"python.{name}": guarded.binary(_operator(name), _operator(name))
        for name in ARITHMETIC + COMPARISONS
    },
    **{f"python.i{name}": guarded.binary(_operator(f"i{name}"), _operator(name)) for name in ARITHMETIC},
    "python.setitem": guarded.set_item,
    "python.len": len,
    "python.min": min,
    "python.max": max,
    "math.prod": guarded.product,
    "Tensor.numel": guarded.numel,
    "Tensor.to": guarded.to,
    "functional.scaled_dot_product_attention": partial(
        guarded.attention, torch.nn.functional.scaled_dot_product_attention
    ),
    "expect.true": guarded.expect,
    "expect.tensor": guarded.expect_tensor,
    "expect.length": guarded.expect_length,
    # Memory that was never written can hold whatever the site's process had there before.
    "torch.empty": torch.zeros,
    "torch.empty_like": torch.zeros_like,
    "Tensor.new_empty": torch.Tensor.new_zeros,
}

FORBIDDEN_KEYWORDS = frozenset({"out", "pin_memory"})  # `out` resizes the tensor that it is given

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def allowed_call(node: Node) -> Call:
    require(node.operation in OPERATIONS, f"the operation {quoted(node.operation)} is not allowed")
    return OPERATIONS[node.operation], node.args, checked_keywords(node)


def is_factory(operation: str, args: Sized, kwargs: Container[str]) -> bool:
    """Whether it makes a tensor with no other to take the device from."""
    is_sized_normal = operation == "torch.normal" and (len(args) > 2 or "size" in kwargs)
    return is_sized_normal or operation in FACTORIES


def checked_keywords(node: Node) -> dict[str, Any]:
    require(FORBIDDEN_KEYWORDS.isdisjoint(node.kwargs), "an operation has a keyword that is not allowed")
    takes_device = is_factory(node.operation, node.args, node.kwargs) or "device" in node.kwargs
    return node.kwargs | ({"device": SiteDevice()} if takes_device else {})
