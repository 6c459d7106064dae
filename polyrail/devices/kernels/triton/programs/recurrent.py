"""Programs that carry a state along each sequence. `states` is None if every sequence is whole."""

import triton
import triton.language as tl

from polyrail.ops import recurrent

UNIT_LENGTH_EPS = tl.constexpr(recurrent.UNIT_LENGTH_EPS)


@triton.jit(do_not_specialize=["sequences"])
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    x_stride: tl.tensor,
    sequences: tl.tensor,
    channels: tl.constexpr,
    taps: tl.constexpr,
    silu: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of channels. `weight` is [taps, channels], and a state has a row less."""
    token = tl.program_id(0)
    channel = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = channel < channels
    sequence, end = 0, sequences
    while end - sequence > 1:  # a binary search for the token's sequence
        middle = (sequence + end) // 2
        is_later = tl.load(starts + middle) <= token
        sequence, end = tl.where(is_later, middle, sequence), tl.where(is_later, end, middle)
    start = tl.load(starts + sequence)

    y = tl.full([tile], 0, tl.float32)
    if bias is not None:
        y += tl.load(bias + channel, inside, 0.0)
    # Triton's interpreter cannot combine a mask with a scalar condition, so scalars are spread.
    spread = tl.full([tile], 0, index)
    if states is not None:
        source = tl.load(sources + sequence) + spread
        target = tl.load(targets + token) + spread
    for tap in tl.static_range(taps):
        row = token - (taps - 1 - tap) + spread
        value = tl.load(x + row * x_stride + channel, inside & (row >= start), 0.0).to(tl.float32)
        if states is not None:
            earlier = states + ((source + 1) * (taps - 1) + row - start) * channels + channel
            value += tl.load(earlier, inside & (row < start) & (source >= 0), 0.0)
            if tap > 0:
                kept = states + (target * (taps - 1) + (tap - 1)) * channels + channel
                tl.store(kept, value, inside & (target >= 0))
        y += value * tl.load(weight + tap * channels + channel, inside, 0.0)
    if silu:
        y *= tl.sigmoid(y)
    tl.store(out + token.to(index) * channels + channel, y, inside)


@triton.jit
def scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    skip: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    dt_stride: tl.tensor,
    beta_stride: tl.tensor,
    heads: tl.constexpr,
    group_size: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    min_time_step: tl.constexpr,
    max_time_step: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_values: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: sequences, heads, tiles of `value_dim`. A tile of the state stays in registers.

    It is the gated delta rule if `beta` is given, and otherwise Mamba2's selective scan.
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    depth, column = (
        tl.arange(0, tile_keys),
        tl.program_id(2) * tile_values + tl.arange(0, tile_values),
    )
    has_key, has_value = depth < key_dim, column < value_dim
    key_at, value_at = head // group_size * key_dim + depth, head * value_dim + column
    within = (head * key_dim + depth)[:, None] * value_dim + column[None, :]
    inside = has_key[:, None] & has_value[None, :]
    state_size: tl.constexpr = heads * key_dim * value_dim

    state = tl.full([tile_keys, tile_values], 0, tl.float32)
    if states is not None:
        source = tl.load(sources + sequence).to(index)
        if source >= 0:
            state = tl.load(states + source * state_size + within, inside, 0.0)
    rate, step_bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    start = tl.load(starts + sequence)
    for offset in range(tl.load(starts + sequence + 1) - start):
        row = (start + offset).to(index)
        query = tl.load(q + row * q_stride + key_at, has_key, 0.0).to(tl.float32)
        key = tl.load(k + row * k_stride + key_at, has_key, 0.0).to(tl.float32)
        value = tl.load(v + row * v_stride + value_at, has_value, 0.0).to(tl.float32)
        step = _softplus(tl.load(dt + row * dt_stride + head).to(tl.float32) + step_bias)
        step = tl.where(step < min_time_step, min_time_step, step)
        if max_time_step is not None:
            step = tl.where(step > max_time_step, max_time_step, step)
        state *= tl.exp(-rate * step)
        if beta is not None:
            query /= tl.sqrt((tl.sum(query * query, 0) + UNIT_LENGTH_EPS) * key_dim)
            key /= tl.sqrt(tl.sum(key * key, 0) + UNIT_LENGTH_EPS)
            strength = tl.sigmoid(tl.load(beta + row * beta_stride + head).to(tl.float32))
            write = strength * (value - tl.sum(state * key[:, None], 0))
        else:
            write = step * value
        state += key[:, None] * write[None, :]
        y = tl.sum(state * query[:, None], 0)
        if skip is not None:
            y += tl.load(skip + head) * value
        tl.store(out + row * (heads * value_dim) + value_at, y, has_value)
        if states is not None:
            target = tl.load(targets + row).to(index)
            if target >= 0:
                tl.store(states + target * state_size + within, state, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Only vendors' libraries have a log1p, and `1 + small` alone would lose a tiny time step.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
