"""A language model's dimensions: all that estimates of its memory and speed need."""

from typing import Annotated, Literal

from pydantic import Field

from jido.schema.record import Record

Size = Annotated[int, Field(gt=0, lt=2**60)]
Count = Annotated[int, Field(ge=0, lt=2**60)]


class CacheGroup(Record):
    """Layers that cache alike."""

    layers: Size
    kv_heads: Size
    """The parts into which GPUs can share it out: 1 for a latent."""
    values: Size
    """What one layer keeps for one token."""
    window: Size | None = None


class DownProjections(Record):
    """The feed-forward matrices whose rows have one length, which decides their GGUF type."""

    row_length: Size
    parameters: Size
    routed: bool = False


class Geometry(Record):
    architecture: str | None = None
    counted: Literal["tensors", "formula", "roughly"]
    """Where `parameters` is from. `roughly`: a typical model, or one with towers left out."""
    parameters: Size
    active_parameters: Size
    """Those that one token passes through: all but the experts that it does not choose."""
    lookup_parameters: Count = 0
    """Of embedding tables that are not also the output layer. A token reads one row of them."""
    expert_parameters: Count = 0
    """Of all routed experts."""
    tower_parameters: Count = 0
    """Of encoders for images and sound. They are not among `parameters`."""
    experts: Size | None = None
    active_experts: Size | None = None

    layers: Size
    width: Size
    feed_forward: Size
    """The width that one token meets, over all its experts."""
    vocabulary: Size
    heads: Count
    kv_heads: Count
    head_size: Count
    value_size: Count
    latent_size: Size | None = None
    """With latent attention, what a layer caches for a token in place of keys and values."""
    cached_layers: Count
    """Those with a KV cache of their own."""
    sliding_layers: Count = 0
    """Those of them that see only the last `sliding_window` tokens."""
    sliding_window: Size | None = None
    caches: list[CacheGroup] = []
    """Layer by layer. The fields above sum it up, and stand in for it in older results."""
    state_values: Count = 0
    """What recurrent layers keep for a sequence, whatever its length."""
    max_context: Size | None = None
    down_projections: list[DownProjections] = []

    dtype: str | None = None
    """Of the published weights, where a config.json says."""
    quantization: str | None = None
    """A GGUF's type, such as Q4_K_M, or the method that a config.json names."""
    quantization_bits: Size | None = None
    """Only older results have it."""
    checkpoint_bytes: Size | None = None
    """Of the safetensors that an engine loads: read from them, or from a quantiser's settings."""
    tensor_bytes: Size | None = None
    """Of a GGUF, as are the two parts of it below."""
    lookup_bytes: Count | None = None
    expert_bytes: Count | None = None

    @property
    def outline(self) -> tuple[int, ...]:
        """What every form of one model shares, from its config.json to any GGUF of it."""
        return self.layers, self.width, self.feed_forward, self.vocabulary, self.heads

    @property
    def cache_groups(self) -> list[CacheGroup]:
        values = self.latent_size or self.kv_heads * (self.head_size + self.value_size)
        if self.caches or not values:
            return self.caches
        heads, sliding = 1 if self.latent_size else self.kv_heads, self.sliding_layers
        return [
            CacheGroup(layers=layers, kv_heads=heads, values=values, window=window)
            for layers, window in (
                (self.cached_layers - sliding, None),
                (sliding, self.sliding_window),
            )
            if layers > 0
        ]
