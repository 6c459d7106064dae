"""torch-npu's ops, computed on the host as their documentation defines them.

Each asserts the documented limits, which the vendor's meta kernels leave unchecked, and must agree
with its meta kernel on shapes and types. None calls Polyrail's references.
"""

import math
from collections import Counter
from itertools import pairwise

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

A2, A3, A950, P310, UNKNOWN = 223, 253, 260, 202, 104
"""Values of `get_soc_version()`."""

CAUSAL_TILE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)

NIBBLES = torch.arange(8, dtype=torch.int32)
"""Where a word's eight codes lie, as the source of the vendor's packer has it."""

calls = Counter()
_doubles = []


def double(*chips):
    def note(function):
        _doubles.append((function, chips))
        return function

    return note


def register(library, runtime):
    for function, chips in _doubles:
        library.impl(function.__name__, _checked(function, chips, runtime), "CPU")


def _checked(function, chips, runtime):
    def call(*args, **kwargs):
        calls[function.__name__] += 1
        assert runtime.get_soc_version() in chips
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        assert all(tensor.numel() for tensor in tensors)
        if runtime.get_soc_version() == P310:
            assert all(tensor.dtype != torch.bfloat16 for tensor in tensors)
        result = function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        assert _forms(result) == _forms(getattr(torch.ops.npu, function.__name__)(*args, **kwargs))
        return result

    return call


def _forms(result):
    return [(one.shape, one.dtype) for one in tree_leaves(result) if one is not None]


@double(A2, A3, A950, P310)
def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.ndim <= 8
    assert (gamma.shape, gamma.dtype) == (x.shape[-1:], x.dtype)
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


@double(A2, A3, A950, P310)
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert (x1.shape, x1.dtype) == (x2.shape, x2.dtype)
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@double(A2, A3, A950, P310)
def npu_swiglu(x, dim=-1):
    assert x.is_contiguous()
    assert x.shape[dim] % (32 if torch.npu.get_soc_version() == P310 else 2) == 0
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


@double(A2, P310)
def npu_gelu(x, *, approximate="none"):
    return functional.gelu(x, approximate=approximate)


@double(A2, A3)
def npu_mrope(positions, query, key, table, head_size, *, rotary_mode="half"):
    width, unit = table.shape[1], 16 if query.dtype == torch.float32 else 32
    assert head_size % unit == width % unit == 0
    assert width <= head_size
    assert query.dtype == key.dtype == table.dtype
    assert positions.dtype in (torch.int32, torch.int64)
    assert positions.shape == query.shape[:-1] == key.shape[:-1]
    first, second = {
        "half": (slice(0, width // 2), slice(width // 2, width)),
        "interleave": (slice(0, width, 2), slice(1, width, 2)),
    }[rotary_mode]
    turn = torch.complex(*table[positions, None].float().chunk(2, -1))

    def turned(x):
        heads = x.unflatten(1, (-1, head_size)).clone()
        pairs = torch.complex(heads[..., first].float(), heads[..., second].float()) * turn
        heads[..., first], heads[..., second] = pairs.real, pairs.imag
        return heads.flatten(1)

    return turned(query), turned(key)


@double(A2, A3, A950, P310)
def npu_apply_rotary_pos_emb(query, key, cos, sin):
    """In the default layout and mode. It rotates in place."""
    batch, tokens, _, head_size = query.shape
    assert head_size == key.shape[3] in (64, 128)
    assert key.shape[:2] == (batch, tokens)
    assert cos.shape == sin.shape == (batch, tokens, 1, head_size)
    assert query.dtype == key.dtype == cos.dtype == sin.dtype
    for x in query, key:
        first, second = x.float().chunk(2, -1)
        x.copy_(x.float() * cos + torch.cat([-second, first], -1) * sin)
    return query.clone(), key.clone()


@double(A2, A3, A950)
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ"):
    assert cache_mode == "Norm"
    assert slots.dtype in (torch.int32, torch.int64)
    assert slots.is_contiguous()
    assert len(slots.unique()) == len(slots)
    for new, cache in (key, key_cache), (value, value_cache):
        blocks, block_size, heads, head_size = cache.shape
        assert (new.shape, new.dtype) == ((len(slots), heads, head_size), cache.dtype)
        assert new.is_contiguous()
        assert cache.is_contiguous()
        assert 0 <= slots.min() <= slots.max() < blocks * block_size
        cache[slots // block_size, slots % block_size] = new


@double(A2, A3, A950)
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    atten_mask=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=2**31 - 1,
    next_tokens=2**31 - 1,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    tokens, heads, head_size = query.shape
    kv_heads = num_key_value_heads or num_heads
    assert input_layout == "TND"
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert all(x.is_contiguous() for x in (query, key, value))
    assert key.shape == value.shape
    assert head_size in (64, 128, 192, 256)  # the manual lacks two that Huawei's own engine uses
    assert heads == num_heads <= 256
    assert heads % kv_heads == 0
    assert heads // kv_heads <= 64
    assert len(actual_seq_lengths) == len(actual_seq_lengths_kv) <= 4096
    assert actual_seq_lengths[-1] == tokens
    _check_mask(atten_mask, sparse_mode)
    if block_table is None:
        assert key.shape == (actual_seq_lengths_kv[-1], kv_heads, head_size)
        places = [torch.arange(*bounds) for bounds in pairwise([0, *actual_seq_lengths_kv])]
    else:
        assert key.shape[1:] == (block_size, kv_heads * head_size)
        places = _paged_places(block_table, block_size, actual_seq_lengths_kv, len(key))

    key, value = (x.view(-1, kv_heads, head_size) for x in (key, value))
    out = torch.empty_like(query)
    for (start, end), place in zip(pairwise([0, *actual_seq_lengths]), places, strict=True):
        assert start < end
        assert 0 < len(place) <= 262144
        visible = torch.ones(end - start, len(place), dtype=torch.bool)
        own_key = len(place) - (end - start)  # the first query's
        if sparse_mode == 3:
            visible = visible.tril(own_key)
        if sparse_mode == 4:
            visible = visible.tril(own_key + next_tokens).triu(own_key - pre_tokens)
        out[start:end] = _attended(query[start:end], key[place], value[place], visible, scale)
    return out, torch.zeros(0)


@double(A2, P310)
def npu_incre_flash_attention(
    query,
    key,
    value,
    *,
    actual_seq_lengths,
    block_table,
    block_size,
    num_heads=1,
    scale_value=1.0,
    num_key_value_heads=0,
):
    """Paged, in the default layout, and within the limits of the 310P."""
    sequences, queries, width = query.shape
    head_size, kv_heads = width // num_heads, num_key_value_heads or num_heads
    assert queries == 1
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert key.shape == value.shape == (len(key), block_size, kv_heads * head_size)
    assert sequences == len(actual_seq_lengths) <= 256
    assert max(actual_seq_lengths) <= 65536
    assert head_size <= 512
    assert num_heads <= min(256, 64 * kv_heads)
    places = _paged_places(block_table, block_size, actual_seq_lengths, len(key))
    key, value = (x.view(-1, kv_heads, head_size) for x in (key, value))
    rows = [
        _attended(q.view(1, num_heads, head_size), key[place], value[place], None, scale_value)
        for q, place in zip(query, places, strict=True)
    ]
    return torch.cat(rows).view(query.shape).to(query.dtype)


def _attended(q, k, v, visible, scale):
    """Each is [tokens, heads, head_size]. A NaN among the masked keys reaches the result."""
    q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, visible, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def _check_mask(mask, sparse_mode):
    assert sparse_mode in ((0,) if mask is None else (3, 4))
    if mask is not None:
        assert mask.is_contiguous()
        assert mask.dtype == CAUSAL_TILE.dtype
        assert torch.equal(mask.view(torch.int64), CAUSAL_TILE.view(torch.int64))


def _paged_places(table, block_size, lengths, blocks):
    counts = [math.ceil(length / block_size) for length in lengths]
    assert block_size == 128
    assert (table.dtype, table.ndim, len(table)) == (torch.int32, 2, len(lengths))
    assert max(counts) <= table.shape[1]
    assert sum(counts) <= blocks
    assert 0 <= table.min() <= table.max() < blocks
    places = (table[..., None] * block_size + torch.arange(block_size)).flatten(1)
    return [row[:length] for row, length in zip(places, lengths, strict=True)]


@double(A2, A3, A950)
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    quant_mode=-1,
    active_expert_range=(),
):
    """Without dropping or quantising, and with the default kind of index, which is to gather by."""
    assert (expert_idx.dtype, expert_idx.ndim, len(expert_idx)) == (torch.int32, 2, len(x))
    assert 0 <= expert_idx.min() <= expert_idx.max() < expert_num <= 10240
    assert (expert_tokens_num_type, expert_tokens_num_flag, quant_mode) == (1, True, -1)
    assert active_num in (-1, 0, expert_idx.numel())
    assert list(active_expert_range) == [0, expert_num]
    order = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    undefined = torch.full(order.shape, math.nan)
    return x[order // expert_idx.shape[1]], order.argsort().int(), counts, undefined


@double(A2, A3, A950)
def npu_grouped_matmul(
    x,
    weight,
    *,
    group_list,
    antiquant_scale=None,
    antiquant_offset=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
):
    """The form with one input, one stack of weights and one output."""
    (x,), (weight,) = x, weight
    assert (group_type, group_list_type) == (0, 1)
    assert split_item in (2, 3)
    assert (x.ndim, weight.ndim) == (2, 3)
    assert x.is_contiguous()
    stored = weight if weight.is_contiguous() else weight.mT
    assert stored.is_contiguous()
    if antiquant_scale is None:
        assert weight.dtype == x.dtype
    else:
        (scale,), (offset,) = antiquant_scale, antiquant_offset
        if scale.ndim == 3:
            assert weight.dtype == torch.int32
            assert not offset.any()
            assert x.shape[1] % scale.shape[1] == 0
        else:
            scale, offset = scale[:, None], offset[:, None]
        stored = weight = _expanded(x, weight, scale, offset, x.shape[1] // scale.shape[1])
    assert max(x.shape[-1], stored.shape[-1]) < 65536
    assert group_list.dtype == torch.int64
    assert 1 < len(group_list) == len(weight) <= 1024
    groups = zip(x.float().split(group_list.tolist()), weight.float(), strict=True)
    return [torch.cat([rows @ matrix for rows, matrix in groups]).to(x.dtype)]


@double(A2, A3, P310)
def npu_weight_quant_batchmatmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset=None,
    quant_scale=None,
    quant_offset=None,
    bias=None,
    antiquant_group_size=0,
):
    assert quant_scale is quant_offset is None
    assert x.ndim == weight.ndim == 2
    assert x.is_contiguous()
    assert weight.is_contiguous() or weight.T.is_contiguous()
    if torch.npu.get_soc_version() == P310:
        assert (weight.dtype, antiquant_group_size) == (torch.int8, 0)
    inputs = x.shape[1]
    assert antiquant_group_size in (0, *range(32, inputs, 32))
    assert antiquant_scale.ndim == (2 if antiquant_group_size else 1)
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    scaling = torch.atleast_2d(antiquant_scale, offset)
    weight = _expanded(x, weight, *scaling, antiquant_group_size or inputs)
    assert max(weight.shape) <= 65535
    if bias is None:
        return (x.float() @ weight).to(x.dtype)
    assert bias.dtype == (torch.float32 if x.dtype == torch.bfloat16 else torch.float16)
    assert bias.shape == weight.shape[1:]
    assert bias.is_contiguous()
    return (x.float() @ weight + bias).to(x.dtype)


def _expanded(x, weight, scale, offset, group_size):
    """[..., inputs, outputs], rounded to the type of `x`."""
    assert x.dtype == scale.dtype == offset.dtype in (torch.float16, torch.bfloat16)
    assert weight.dtype in (torch.int8, torch.int32)
    if weight.dtype == torch.int32:
        assert weight.is_contiguous()  # or its words would lie along the inputs
        weight = (weight[..., None] << 28 - 4 * NIBBLES >> 28).flatten(-2)
    *stack, inputs, outputs = weight.shape
    assert scale.shape == offset.shape == (*stack, math.ceil(inputs / group_size), outputs)
    assert scale.is_contiguous()
    assert offset.is_contiguous()
    group = torch.arange(inputs) // group_size
    return ((weight + offset[..., group, :]) * scale[..., group, :]).float()
