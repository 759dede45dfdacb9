"""Scaled dot-product attention: softmax(Q K' / sqrt(D)) V over B x H x S x D.

`kv_heads` below H gives grouped-query attention: consecutive query heads share a key head.
`queries` below S gives decoding: the queries are the last positions of the sequence.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jido.dtypes import DTYPES, Array, round_to
from jido.ops.matmul import ggml_product, jax_cast, jax_product
from jido.ops.operation import Operand, Operation, Problem, Sample, spread
from jido.ops.programs import SEQUENCE_FIRST, Graph, OnnxNode, Program, Recipe, Target, calling

_LONG_SEQUENCE = 1024
_HEADS_LAST = dict.fromkeys("qkv", SEQUENCE_FIRST)


def operands(
    b: int, h: int, s: int, d: int, causal: bool, kv_heads: int | None, queries: int | None
) -> list[Operand]:
    keys = (b, kv_heads or h, s, d)
    return [Operand("q", (b, h, queries or s, d)), Operand("k", keys), Operand("v", keys)]


def flops(
    b: int, h: int, s: int, d: int, causal: bool, kv_heads: int | None, queries: int | None
) -> int:
    """Count unmasked pairs only: fused kernels skip the rest, and would beat the peak."""
    length = queries or s
    masked = length * (length - 1) // 2 if causal else 0
    return 4 * b * h * d * (length * s - masked)


def causal_bias(problem: Problem, grouped: bool = False) -> Array:
    """What to add to the scores. `grouped`: the heads that share a key head are one run of rows."""
    (_, heads, queries, _), (_, kv_heads, keys, _) = (x.shape for x in problem.operands[:2])
    bias = np.where(visible(queries, keys), np.float32(0), np.float32("-inf"))
    return np.tile(bias, (heads // kv_heads, 1)) if grouped else bias


def visible(queries: int, keys: int, rows: Array | None = None) -> Array:
    """The causal mask, or some of its rows: True where a query may look at a key."""
    positions = (np.arange(queries) if rows is None else rows) + keys - queries
    mask: Array = np.arange(keys) <= positions[:, None]
    return mask


def _shares(q: Array, k: Array, mask: Array | None) -> Any:
    """Of one head."""
    scores = q.astype(np.float64) @ k.T
    scores /= np.sqrt(q.shape[1])
    if mask is not None:
        scores[~mask] = -np.inf
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _attend(q: Array, k: Array, v: Array, causal: bool, picks: list[Array]) -> Array:
    batches, heads, rows = picks
    group = q.shape[1] // k.shape[1]
    mask = visible(q.shape[2], k.shape[2], rows) if causal else None
    output = np.empty((len(batches), len(heads), len(rows), v.shape[3]))
    for i, j in np.ndindex(output.shape[:2]):
        batch, head = batches[i], heads[j]
        shares = _shares(q[batch, head, rows], k[batch, head // group], mask)
        output[i, j] = shares @ v[batch, head // group]
    return output


def gradients(dy: Array, q: Array, k: Array, v: Array, causal: bool = False) -> list[Array]:
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    mask = visible(q.shape[2], k.shape[2]) if causal else None
    for own in np.ndindex(q.shape[:2]):
        shared = own[0], own[1] // (q.shape[1] // k.shape[1])
        shares, dshares = _shares(q[own], k[shared], mask), dy[own] @ v[shared].T
        dscores = shares * (dshares - (shares * dshares).sum(axis=1, keepdims=True))
        dq[own] = dscores @ k[shared] / np.sqrt(q.shape[3])
        dk[shared] += dscores.T @ q[own] / np.sqrt(q.shape[3])
        dv[shared] += shares.T @ dy[own]
    return [dq, dk, dv]


def reference(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    return _attend(q, k, v, causal, [np.arange(length) for length in q.shape[:3]])


def sample(q: Array, k: Array, v: Array, causal: bool = False) -> Sample:
    picks = [spread(q.shape[0], 3), spread(q.shape[1], 6), spread(q.shape[2], 128)]
    return Sample(np.ix_(*picks), _attend(q, k, v, causal, picks))


def invalid(h: int, s: int, kv_heads: int | None, queries: int | None, **_: int) -> str | None:
    if kv_heads and h % kv_heads:
        return f"kv_heads ({kv_heads}) must divide the {h} heads"
    if queries and queries > s:
        return f"queries ({queries}) cannot exceed the sequence length ({s})"
    return None


OPERATION = Operation(
    name="attention",
    dims=("b", "h", "s", "d"),
    shapes=("1x8x256x64", "1x8x1024x64", "2x16x512x128"),
    large_shapes=("4x16x2048x128", "1x16x8192x128"),
    params={"causal": False, "kv_heads": None, "queries": None},
    keywords=("causal",),
    operands=operands,
    flops=flops,
    reference=reference,
    sample=sample,
    gradients=gradients,
    scratch=lambda b, h, s, queries, **_: 2 * b * h * s * (queries or s),
    invalid=invalid,
    axes={"batch": ("b",)},
    sum_length=lambda s, d, **_: s + d,
)


def _counts(problem: Problem) -> tuple[int, int, int, int]:
    """Query heads, queries, key heads and keys."""
    (_, heads, queries, _), (_, kv_heads, keys, _) = (x.shape for x in problem.inputs[:2])
    return heads, queries, kv_heads, keys


def _bias(problem: Problem, dtype: str, grouped: bool = False) -> list[tuple[Array, str]]:
    return [(causal_bias(problem, grouped), dtype)] if problem.size["causal"] else []


def on_numpy(problem: Problem, target: Target) -> Program:
    def attention(q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
        output = np.empty_like(q)
        group = q.shape[1] // k.shape[1]
        scale = q.shape[3] ** -0.5
        # Head by head, so that the scores stay in cache between passes.
        for batch, head in np.ndindex(q.shape[:2]):
            scores = (q[batch, head] * scale) @ k[batch, head // group].T
            if bias is not None:
                scores += bias
            scores -= scores.max(axis=1, keepdims=True)
            np.exp(scores, out=scores)
            np.matmul(scores, v[batch, head // group], out=output[batch, head])
            output[batch, head] /= scores.sum(axis=1, keepdims=True)
        return output

    return Program(calling(attention), extras=_bias(problem, problem.dtype))


def on_pytorch(problem: Problem, target: Target) -> Program:
    import torch

    heads, queries, kv_heads, keys = _counts(problem)
    options, masks = {"enable_gqa": True} if heads != kv_heads else {}, []
    if problem.size["causal"] and queries == keys:
        options["is_causal"] = True
    elif problem.size["causal"] and queries > 1:
        # is_causal would align the queries with the first keys, not the last.
        masks.append((visible(queries, keys), "bool"))

    def kernel(arrays: Sequence[Any]) -> str:
        """PyTorch picks one silently, by shape, mask, dtype and hardware."""
        if target.device == "metal":
            return "mps attention"
        given = (*arrays[:3], *arrays[len(problem.operands) :])
        choice = torch.nn.attention.SDPBackend(torch._fused_sdp_choice(*given, **options))
        return str(choice.name).lower().replace("_", " ")

    bind = calling(torch.nn.functional.scaled_dot_product_attention, **options)
    return Program(bind, implementation=kernel, extras=masks)


def on_pytorch_in_pieces(problem: Problem, target: Target) -> Program:
    """For the answers in float64. It holds the scores of one head at a time, backward too."""
    import torch
    from torch.utils.checkpoint import checkpoint

    heads, queries, kv_heads, keys = _counts(problem)

    def one_head(q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if problem.size["causal"]:
            hidden = q.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
            scores = scores.masked_fill(hidden, -np.inf)
        return torch.softmax(scores, -1) @ v

    def attention(q: Any, k: Any, v: Any) -> Any:
        attend = partial(checkpoint, one_head, use_reentrant=False) if q.requires_grad else one_head
        shared = list(zip(k.unbind(1), v.unbind(1), strict=True))
        group = heads // kv_heads
        return torch.stack([attend(x, *shared[n // group]) for n, x in enumerate(q.unbind(1))], 1)

    return Program(calling(attention))


def _cudnn_takes(problem: Problem, target: Target) -> bool:
    """Its fused kernel needs Ampere or later, which is also where bf16 begins."""
    size = problem.size
    return (
        target.device == "cuda"
        and problem.dtype in ("fp16", "bf16")
        and target.computes_in("bf16") == "bf16"
        and size["d"] in range(8, 129, 8)
        and size["s"] % 2 == 0
        and size["queries"] in (None, size["s"])
    )


def on_jax(problem: Problem, target: Target) -> Program:
    import jax

    causal, product = problem.size["causal"], jax_product(problem, target)
    if _cudnn_takes(problem, target):
        bind = calling(jax.nn.dot_product_attention, is_causal=causal, implementation="cudnn")
        return Program(bind, None, _HEADS_LAST, SEQUENCE_FIRST, implementation="cudnn attention")
    heads, queries, kv_heads, keys = _counts(problem)

    def attention(q: Any, k: Any, v: Any) -> Any:
        """On a CPU, jax.nn.dot_product_attention takes twice as long and refuses fp16."""
        grouped = q if heads == kv_heads else q.reshape(len(q), kv_heads, -1, q.shape[3])
        scores = product(grouped, k.swapaxes(2, 3)) * q.shape[3] ** -0.5
        if causal:
            mask = jax.numpy.tri(queries, keys, keys - queries, dtype=bool)
            scores = jax.numpy.where(jax.numpy.tile(mask, (heads // kv_heads, 1)), scores, -np.inf)
        output = jax_cast(product(jax_cast(jax.nn.softmax(scores), q), v), q)
        return output if heads == kv_heads else output.reshape(q.shape)

    return Program(calling(attention))


def on_tensorflow(problem: Problem, target: Target) -> Program:
    import tensorflow as tf

    def attention(q: Any, k: Any, v: Any, bias: Any = None) -> Any:
        """Query heads that share a key head become one longer run of queries."""
        _, heads, _, d = q.shape
        if heads != k.shape[1]:
            return tf.reshape(attention(tf.reshape(q, (*k.shape[:2], -1, d)), k, v, bias), q.shape)
        scores = tf.matmul(q * d**-0.5, k, transpose_b=True)
        return tf.matmul(tf.nn.softmax(scores if bias is None else scores + bias), v)

    return Program(calling(attention), extras=_bias(problem, problem.dtype, grouped=True))


def _standard_graph(problem: Problem) -> Graph:
    """Query heads that share a key head become one longer run of queries."""
    shape, (b, kv_heads, _, d) = (operand.shape for operand in problem.inputs[:2])
    tables = {
        "scale": (round_to(np.array([d**-0.5]), DTYPES[problem.dtype].stored_as), problem.dtype),
        "groups": (np.array([b, kv_heads, -1, d]), "int64"),
        "heads": (np.array(shape), "int64"),
    }
    nodes = [
        OnnxNode("Reshape", ["q", "groups"], "grouped"),
        OnnxNode("Transpose", ["k"], "keys", {"perm": [0, 1, 3, 2]}),
        OnnxNode("MatMul", ["grouped", "keys"], "products"),
        OnnxNode("Mul", ["products", "scale"], "scores"),
    ]
    if problem.size["causal"]:
        (tables["bias"],) = _bias(problem, problem.dtype, grouped=True)
        nodes.append(OnnxNode("Add", ["scores", "bias"], "masked"))
    nodes += [
        OnnxNode("Softmax", [nodes[-1].output], "weights", {"axis": -1}),
        OnnxNode("MatMul", ["weights", "v"], "attended"),
        OnnxNode("Reshape", ["attended", "heads"]),
    ]
    return Graph(nodes, tables=tables)


def on_onnx(problem: Problem, target: Target) -> Graph:
    heads, queries, kv_heads, keys = _counts(problem)
    causal, dialect = problem.size["causal"] and queries > 1, target.onnx_dialect
    # On a CPU its tiled kernel is a fifth faster here; elsewhere the Attention operator is.
    tiled = dialect == "cpu" and keys >= _LONG_SEQUENCE and not causal
    if (heads, queries) == (kv_heads, keys) and (tiled or dialect == "cuda"):
        options = {"num_heads": heads, "unidirectional": int(causal)}
        node = OnnxNode("MultiHeadAttention", "qkv", "y", options, "com.microsoft")
        return Graph([node], layouts=_HEADS_LAST, output_layout=SEQUENCE_FIRST, merge_heads=True)
    if dialect != "cpu":
        return _standard_graph(problem)
    if causal and queries != keys:
        mask = {"mask": (visible(queries, keys), "bool")}
        return Graph([OnnxNode("Attention", [*"qkv", "mask"])], 23, mask)
    return Graph([OnnxNode("Attention", "qkv", "y", {"is_causal": int(causal)})], 23)


def on_openvino(problem: Problem, target: Target) -> Recipe:
    from openvino import opset13 as ops

    heads, queries, kv_heads, keys = _counts(problem)
    causal, shape = problem.size["causal"] and queries > 1, problem.output_shape

    def attention(q: Any, k: Any, v: Any) -> Any:
        if (heads, queries) == (kv_heads, keys):
            return ops.scaled_dot_product_attention(q, k, v, causal=causal)
        # Query heads that share a key head become one longer run of queries.
        grouped = ops.reshape(q, [shape[0], kv_heads, -1, shape[3]], False)
        mask = ops.constant(causal_bias(problem, grouped=True) == 0) if causal else None
        attended = ops.scaled_dot_product_attention(grouped, k, v, mask)
        return ops.reshape(attended, list(shape), False)

    return Recipe(attention)


def on_ggml(problem: Problem, target: Target) -> Recipe:
    import ggml

    _, _, queries, d = problem.output_shape
    masks, dtypes = _bias(problem, "fp16"), {"q": "fp32"}

    def fused(context: Any, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        output = ggml.ggml_flash_attn_ext(context, q, k, v, mask, d**-0.5, 0.0, 0.0)
        ggml.ggml_flash_attn_ext_set_prec(output, ggml.GGML_PREC_F32)
        return output

    def unfused(context: Any, q: Any, k: Any, v_transposed: Any, mask: Any = None) -> Any:
        shares = ggml.ggml_soft_max_ext(context, ggml_product(context, q, k), mask, d**-0.5, 0.0)
        return ggml_product(context, shares, v_transposed)

    # Where its tiles do not fit, the CPU's flash kernel sums fp16 values in fp16, which fails
    # the check at a thousand keys. llama.cpp's other way of attending does not.
    if target.device == "cpu" and problem.dtype == "fp16" and (queries < 64 or d % 16):
        return Recipe(unfused, "mul_mat and soft_max", {"v": (0, 1, 3, 2)}, None, dtypes, masks)
    computes_in = {}
    if target.device in ("cuda", "rocm"):
        # It converts keys and values to fp16, except on some GPUs for one or two queries.
        computes_in["bf16"] = "fp16" if queries > 2 else None
    return Recipe(fused, "flash_attn_ext", {}, SEQUENCE_FIRST, dtypes, masks, computes_in)
