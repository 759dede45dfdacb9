"""The kind of a profile's row, from the name of its operator or kernel.

It is not stored, so that the profiles of every release have it.
"""

import re
from functools import lru_cache

from jido.schema.profile import LOADING, OTHERS, OUTSIDE, VIEWS, Operator

MATMULS, CONVOLUTIONS, ATTENTION = "matmuls", "convolutions", "attention"
BATCH_NORMS, OTHER_NORMS, ELEMENTWISE = "batch norms", "other norms", "elementwise"
REDUCTIONS, COPIES, HOST_COPIES = "reductions", "copies", "host copies"
COMMUNICATION, OPTIMIZER, FUSED, OTHER = "communication", "optimizer", "fused kernels", "other"

_COLLECTIVES = {
    "all_reduce": "all_?reduce|cross_device_reduce",
    "reduce_scatter": "reduce_?scatter",
    "all_gather": "all_?gather",
    "all_to_all": "all_?to_?all",
}
# These words also name operators that stay on one device.
_WITHIN_A_LIBRARY = {"broadcast": "broadcast", "send_recv": "send|recv"}
_LIBRARY = re.compile(r"[nr]ccl|c10d|gloo|nvshmem|deep_ep|record_param_comms", re.IGNORECASE)

# The first match counts. A compiler names a kernel after all that it fused, so those come first.
_PATTERNS = (
    (FUSED, r"^triton_(?!tem|mm|bmm|conv|flex)(poi|per|red|for|spl|$|_?\d)|^cpp_fused|^Subgraph"),
    (ATTENTION, r"attention|attn|_mha_|sdpa|fmha|flash_?(fwd|bwd)|flashinfer::Batch"),
    (BATCH_NORMS, r"batch_?norm|(^|[_:])bn_(fw|bw)"),
    (COPIES, r"nchwToNhwc|nhwcToNchw|^Reorder|^batched_transpose|^SubTensorOp"),
    (CONVOLUTIONS, r"conv(?!ert)|[dw]grad|fprop|scudnn|winograd|^igemm_"),
    (
        MATMULS,
        r"matmul|gem[mv]|^nvjet|^Cijk_|splitKreduce|FullyConnected|^triton_tem|^einsum$"
        r"|(^|[_:])(b?mm|addb?mm|baddbmm|mv|linear)($|_)",
    ),
    (OTHER_NORMS, r"(layer|rms|group|instance)_?norm|^MVN$|RowwiseMoments|GammaBeta"),
    ("softmax", r"soft_?max"),
    ("pooling", r"pool"),
    ("indexing", r"embedding|index|gather|scatter"),
    (
        REDUCTIONS,
        r"^(sum|mean|a?max|a?min|argmax|var|std|norm|linalg_vector_norm|any|all|cumsum)$"
        r"|reduce",
    ),
    (
        COPIES,
        r"copy|^mem(cpy|set)|^(cat|concat|stack|clone|cast|autocast|convert|transpose"
        r"|contiguous|repeat\w*|\w*pad(_nd)?|fill_?|zero_|(new_)?(zeros|ones|full)(_like)?"
        r"|(slice|select)_backward)$",
    ),
    (
        ELEMENTWISE,
        r"elementwise|eltwise|multi_tensor_apply|^_foreach_|dropout|[gr]elu|silu|act_and_mul"
        r"|^(add|r?sub|mul|div|neg|pow|r?sqrt|exp|log|tanh|sigmoid|erf|sin|cos|abs|clamp\w*|clip|eq|ne"
        r"|[lg][te]|hard\w+|addc(mul|div)|lerp|where|masked_fill|threshold|reciprocal|square|softplus"
        r"|mish|elu|bitwise_\w+|logical_\w+)(_|_backward)?$",
    ),
)
_KINDS = [(kind, re.compile(text, re.IGNORECASE)) for kind, text in _PATTERNS]
_NAMED = {OUTSIDE, LOADING, VIEWS, COMMUNICATION, OPTIMIZER, *(kind for kind, _ in _KINDS)}


def collective(name: str) -> str | None:
    """The usual name of what a kernel or an operator exchanges with other devices, if it does."""
    in_library = _LIBRARY.search(name) or name in (*_WITHIN_A_LIBRARY, COMMUNICATION)
    known = {**_COLLECTIVES, **(_WITHIN_A_LIBRARY if in_library else {})}
    found = (usual for usual, text in known.items() if re.search(text, name, re.IGNORECASE))
    return next(found, COMMUNICATION if in_library else None)


@lru_cache(maxsize=4096)
def kind_named(op: str) -> str:
    if op in _NAMED:
        return op
    kind = next((kind for kind, pattern in _KINDS if pattern.search(op)), OTHER)
    # A product that is fused with a collective keeps the device at work.
    return COMMUNICATION if kind not in (FUSED, MATMULS) and collective(op) else kind


def public_name(row: Operator) -> str:
    """An operator that jido does not know may be named after private code. Its kind is sent."""
    if row.flops is not None or row.op in (OTHERS, *_COLLECTIVES, *_WITHIN_A_LIBRARY):
        return row.op
    return kind_named(row.op)


def kind_of(row: Operator) -> str:
    if row.crosses_link:
        return HOST_COPIES
    kind = kind_named(row.op)
    by_stage = row.stage == "optimizer" and row.is_kernel and kind != COMMUNICATION
    return OPTIMIZER if by_stage else kind
