"""Every operator that an exported graph may name, and the arguments that a site sets for itself.

Left out on purpose: whatever reaches files (from_file), raw memory (as_strided, set_, resize_, `out`,
_unsafe_*), global state (seeds, generators, printing) or the autograd engine; sparse, nested and quantised
tensors; and the kernels of one backend (native_*, cudnn_*, mkldnn_*), which trust their arguments.
So do ctc_loss, embedding_bag and pdist. A few more are run only behind a check of ours.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from secagg_fl.model.graph import guarded, operations
from secagg_fl.model.graph.schema import GraphError, Node, SiteDevice, Spread, quoted, require

# Each with its form in place, where torch has one.
_OPERATORS = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min clip conj conj_physical copysign cos cosh
    deg2rad digamma div divide erf erfc erfinv exp exp2 expm1 fix float_power floor floor_divide fmax fmin
    fmod frac frexp gcd heaviside hypot i0 igamma igammac lcm ldexp lerp lgamma log log10 log1p log2 logaddexp
    logaddexp2 logit maximum minimum mul multiply mvlgamma nan_to_num neg negative nextafter polygamma
    positive pow rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt
    square sub subtract tan tanh true_divide trunc xlogy eq ne lt le gt ge less less_equal greater
    greater_equal not_equal equal allclose isclose isfinite isin isinf isnan isneginf isposinf isreal where
    logical_and logical_not logical_or logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift

    all any amax amin aminmax argmax argmin argsort count_nonzero cummax cummin cumprod cumsum diff dist
    kthvalue logcumsumexp logsumexp max mean median min mode msort nanmean nanmedian nanquantile nansum norm
    prod quantile renorm sort std std_mean sum topk var var_mean cov corrcoef trapezoid cumulative_trapezoid
    gradient bincount bucketize histc searchsorted _unique2 unique_dim unique_consecutive

    addbmm addmm addmv addr baddbmm bilinear bmm cdist cross det dot einsum ger inner inverse kron linear
    logdet matmul matrix_exp matrix_power mm mv outer pinverse slogdet tensordot trace vdot linalg_cholesky
    linalg_cholesky_ex linalg_cross linalg_det linalg_diagonal linalg_eigh linalg_eigvalsh linalg_inv
    linalg_matmul linalg_matrix_exp linalg_matrix_norm linalg_matrix_power linalg_multi_dot linalg_norm
    linalg_pinv linalg_qr linalg_slogdet linalg_solve linalg_solve_triangular linalg_svd linalg_svdvals
    linalg_vecdot linalg_vector_norm linalg_householder_product cholesky_solve special_digamma special_entr
    special_erf special_erfc special_erfcx special_erfinv special_exp2 special_expit special_expm1
    special_gammaln special_i0 special_i0e special_i1 special_i1e special_log1p special_log_ndtr
    special_log_softmax special_logit special_logsumexp special_ndtr special_ndtri special_sinc
    special_softmax special_xlog1py special_xlogy complex polar real imag view_as_complex view_as_real
    resolve_conj resolve_neg stft istft fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft
    fft_rfft2 fft_rfftn fft_irfft fft_irfft2 fft_irfftn fft_fftshift fft_ifftshift fft_fftfreq fft_rfftfreq

    block_diag broadcast_tensors broadcast_to cartesian_prod cat chunk clone column_stack concat concatenate
    constant_pad_nd contiguous diag diag_embed diagflat diagonal dstack expand expand_as fill_diagonal flatten
    flip fliplr flipud hstack meshgrid narrow pad ravel repeat repeat_interleave reshape reshape_as roll rot90
    select slice split split_with_sizes stack tensor_split tile tril triu unbind unflatten unfold view view_as
    vstack atleast_1d atleast_2d atleast_3d hsplit vsplit dsplit im2col col2im pixel_shuffle pixel_unshuffle
    channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d alias copy fill zero item to _to_copy type_as argwhere embedding gather index index_add
    index_copy index_fill index_put index_reduce index_select masked_fill masked_scatter masked_select nonzero
    one_hot scatter scatter_add scatter_reduce select_scatter slice_scatter diagonal_scatter take
    take_along_dim

    arange eye full full_like linspace logspace new_full new_ones new_zeros ones ones_like scalar_tensor zeros
    zeros_like tril_indices triu_indices hann_window hamming_window blackman_window bartlett_window bernoulli
    cauchy exponential geometric log_normal multinomial normal poisson rand rand_like randint randint_like
    randn randn_like randperm uniform _standard_gamma _sample_dirichlet

    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish prelu
    relu relu6 rrelu selu silu softmax softplus softshrink threshold dropout alpha_dropout feature_dropout
    feature_alpha_dropout batch_norm group_norm instance_norm layer_norm rms_norm _weight_norm norm_except_dim
    convolution scaled_dot_product_attention cosine_similarity pairwise_distance lstm gru rnn_tanh rnn_relu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell max_unpool2d max_unpool3d affine_grid_generator
    grid_sampler upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa

    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss nll_loss
    nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_IN_1D_2D_3D = """
    conv{} conv_transpose{} avg_pool{} max_pool{} max_pool{}_with_indices adaptive_avg_pool{}
    adaptive_max_pool{} upsample_nearest{} _upsample_nearest_exact{}
"""
# In place, these would change the shapes of the model's state.
_NEVER_IN_PLACE = """
    squeeze unsqueeze t transpose permute movedim moveaxis swapaxes swapdims numpy_T matrix_H mT mH adjoint
    detach __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__
"""
_NAMES = frozenset(
    [
        *(name + ending for name in _OPERATORS.split() for ending in ("", "_")),
        *(name.format(f"{n}d") for name in _IN_1D_2D_3D.split() for n in (1, 2, 3)),
        *_NEVER_IN_PLACE.split(),
    ]
)
_PACKED_SEQUENCES = "data"  # this overload of the recurrent layers trusts its batch sizes

_PYTHON = (*operations.ARITHMETIC, *operations.COMPARISONS, "neg", "pos", "abs", "getitem")
_OF_NUMBERS: dict[str, Any] = {
    **{"min": torch.sym_min, "max": torch.sym_max, "not": torch.sym_not, "round": round},
    **{"int": torch.sym_int, "float": torch.sym_float, "sqrt": lambda number: operator.pow(number, 0.5)},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "log2")},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"python.{name}": operations.OPERATIONS[f"python.{name}"] for name in _PYTHON},
    **{f"number.{name}": guarded.on_numbers(function) for name, function in _OF_NUMBERS.items()},
    "Tensor.size": torch.Tensor.size,
    "Tensor.numel": torch.Tensor.numel,
    "expect.true": guarded.expect,
    "expect.keys": guarded.expect_keys,
    "expect.input": guarded.expect_input,
    "expect.sizes": guarded.expect_sizes,
}

# By an argument's type. Torch would take a number for the last two, and so any dtype or format.
_SET_BY_THE_SITE = {"Device": SiteDevice(), "Layout": None, "Generator": None}
_LITERALS = {"ScalarType": torch.dtype, "MemoryFormat": torch.memory_format}


@cache
def operators() -> dict[str, Any]:
    """By names such as "aten.add.Tensor". TorchScript's overloads, as for lists and text, have no kernel."""
    packets = (getattr(torch.ops.aten, name, None) for name in sorted(_NAMES))
    every = (getattr(packet, overload) for packet in packets if packet for overload in packet.overloads())
    return {
        str(overload): overload
        for overload in every
        if torch._C._dispatch_has_kernel(overload.name())
        and overload._overloadname != _PACKED_SEQUENCES
        and not any(argument.is_out for argument in overload._schema.arguments)
    }


def allowed_call(node: Node) -> operations.Call:
    if node.operation in FUNCTIONS:
        require(not node.kwargs, "a function is given a keyword")
        return FUNCTIONS[node.operation], node.args, {}
    if (overload := operators().get(node.operation)) is None:
        raise GraphError(f"the operator {quoted(node.operation)} is not allowed")
    require(not any(isinstance(arg, Spread) for arg in node.args), "an operator's arguments are spread")
    args, kwargs = list(node.args), dict(node.kwargs)
    for place, argument in enumerate(overload._schema.arguments):
        kind, name = type_of(argument), argument.name
        given: Any = args if place < len(args) and not argument.kwarg_only else kwargs
        key = place if given is args else name
        if kind in _SET_BY_THE_SITE or name == "pin_memory":
            given[key] = _SET_BY_THE_SITE.get(kind)
        elif kind in _LITERALS and (given is args or name in kwargs):
            require(isinstance(given[key], _LITERALS[kind] | None), f"the {name} of an operator is malformed")
    check = _CHECKED.get(node.name)
    return partial(check, overload) if check else overload, tuple(args), kwargs


def type_of(argument: Any) -> str:
    return str(argument.real_type).removeprefix("Optional[").removesuffix("]")


def _weight_norm(_fused: Any, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel reads past the end of a short `g`."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _without_overflow(overload: Any, *args: Any, **kwargs: Any) -> Any:
    """These add or divide their arguments before they check them."""
    numbers = (n for n in tree_leaves((args, kwargs)) if isinstance(n, int))
    require(all(abs(number) < 2**60 for number in numbers), "an integer is too large")
    return overload(*args, **kwargs)


def _grid_sampler(
    overload: Any, input: Any, grid: Any, interpolation_mode: Any, padding_mode: Any, align_corners: Any
) -> Any:
    """For a mode that it does not know, it returns memory that it has not written."""
    known = all(type(mode) is int and 0 <= mode <= 2 for mode in (interpolation_mode, padding_mode))
    require(known, "a mode of sampling is not known")
    return overload(input, grid, interpolation_mode, padding_mode, align_corners)


def _of_one_shape(overload: Any, self: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """With an empty target, these return memory that they have not written."""
    require(self.shape == target.shape, "a loss's scores and labels differ in shape")
    return overload(self, target, *args, **kwargs)


def _recurrent(gates: int, overload: Any, *args: Any, **kwargs: Any) -> Any:
    """The kernels rely on nn.LSTM and its kin to have checked the shapes."""
    given = dict(zip((a.name for a in overload._schema.arguments), args, strict=False)) | kwargs
    x, weights, layers, ways = (
        given["input"],
        given["params"],
        given["num_layers"],
        1 + bool(given["bidirectional"]),
    )
    states = list(given["hx"]) if gates == 4 else [given["hx"]]
    require(x.ndim == 3 and x.numel() and 0 < layers <= len(weights), "a recurrent layer is malformed")
    out, hidden, rows = states[0].shape[-1], states[-1].shape[-1], x.shape[0 if given["batch_first"] else 1]
    shapes: list[tuple[int, ...]] = [
        (layers * ways, rows, size) for size in (out, hidden)[: 1 + (gates == 4)]
    ]
    for place in range(layers * ways):
        shapes += [(gates * hidden, x.shape[2] if place < ways else ways * out), (gates * hidden, out)]
        shapes += [(gates * hidden,)] * 2 * bool(given["has_biases"]) + [(out, hidden)] * (out != hidden)
    fits = out and hidden and [tuple(tensor.shape) for tensor in (*states, *weights)] == shapes
    require(
        fits and all(t.is_floating_point() for t in (x, *states, *weights)), "a recurrent layer is malformed"
    )
    return overload(*args, **kwargs)


_CHECKED: dict[str, Callable[..., Any]] = {
    "_weight_norm": _weight_norm,
    "grid_sampler": _grid_sampler,
    "binary_cross_entropy": _of_one_shape,
    "soft_margin_loss": _of_one_shape,
    "scaled_dot_product_attention": guarded.attention,
    **{name: _without_overflow for name in _NAMES if name == "arange" or "pad" in name},
    **{
        name: partial(_recurrent, gates)
        for name, gates in {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}.items()
    },
}
