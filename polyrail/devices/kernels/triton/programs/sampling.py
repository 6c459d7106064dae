"""Sampling without a sort, and without atomics, so the same inputs always give the same token.

A logit's key is an integer that has the same order. Top-k and top-p each keep the keys from some
cutoff up. It is the greatest at which the kept tokens are enough: in number for top-k, and in
weight for top-p. A radix search finds it, one digit in each pass. In a pass, every program sums
what each value of the digit would keep of its part of the row. The next launch adds up the parts
and picks the digit.

`sums` is [rows, 2, passes, parts, digits], for top-k and then top-p. `prefixes` is [rows, 2,
passes], and holds the digits that were known before each pass. `maxima` and `masses` are [rows,
tiles].
"""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))

# The columns of `settings`
TEMPERATURE = tl.constexpr(0)
TOP_K = tl.constexpr(1)
TOP_P = tl.constexpr(2)
MIN_P = tl.constexpr(3)
UNIFORM = tl.constexpr(4)


@triton.jit
def find_maxima(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    maxima: tl.tensor,
    vocabulary: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: rows, tiles. A NaN counts as infinity, since either leaves its row without a token."""
    row, at = tl.program_id(0).to(index), tl.program_id(1)
    x = _load_tile(logits + row * logits_stride, at, vocabulary, tile).to(tl.float32)
    tl.store(maxima + row * tl.num_programs(1) + at, tl.max(tl.where(x == x, x, float("inf")), 0))


@triton.jit(do_not_specialize=["done"])
def search_cutoff(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    prefixes: tl.tensor,
    done: tl.tensor,
    top_p: tl.constexpr,
    vocabulary: tl.constexpr,
    passes: tl.constexpr,
    digit_bits: tl.constexpr,
    tile: tl.constexpr,
    tile_tiles: tl.constexpr,
    tile_parts: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: rows, parts. One pass of the search for top-p or top-k, after `done` others."""
    row, part, parts = tl.program_id(0).to(index), tl.program_id(1), tl.num_programs(1)
    setting = settings + row * settings_stride
    if _is_off(setting, top_p):
        return

    tiles: tl.constexpr = (vocabulary + tile - 1) // tile
    digits: tl.constexpr = 2**digit_bits
    digit = tl.arange(0, digits)
    prefix = _cutoff(sums, prefixes, setting, row, done, top_p, passes, digit_bits, tile_parts)
    trials = prefix ^ (digit << (32 - (done + 1) * digit_bits))
    if top_p:
        best = _best(maxima, row, tiles, tile_tiles)
        kth = _cutoff(sums, prefixes, setting, row, passes, False, passes, digit_bits, tile_parts)
        trials = tl.maximum(trials, kth)

    kept = tl.full([digits], 0, tl.float32)
    for at in range(part, tiles, parts):
        x = _load_tile(logits + row * logits_stride, at, vocabulary, tile)
        amounts = _weights(x, best, setting) if top_p else tl.full([tile], 1, tl.float32)
        kept += tl.sum(tl.where(_keys(x)[None, :] >= trials[:, None], amounts[None, :], 0.0), 1)
    this_pass = _first_pass(row, top_p, passes) + done
    tl.store(sums + (this_pass * parts + part) * digits + digit, kept)
    tl.store(prefixes + this_pass, prefix, part == 0)


@triton.jit
def sum_kept(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    prefixes: tl.tensor,
    cutoffs: tl.tensor,
    masses: tl.tensor,
    vocabulary: tl.constexpr,
    passes: tl.constexpr,
    digit_bits: tl.constexpr,
    tile: tl.constexpr,
    tile_tiles: tl.constexpr,
    tile_parts: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: rows, parts. Writes each row's cutoff, and the weight that is kept of each tile."""
    row, part = tl.program_id(0).to(index), tl.program_id(1)
    setting = settings + row * settings_stride
    tiles: tl.constexpr = (vocabulary + tile - 1) // tile
    best = _best(maxima, row, tiles, tile_tiles)
    cutoff = tl.maximum(
        _cutoff(sums, prefixes, setting, row, passes, False, passes, digit_bits, tile_parts),
        _cutoff(sums, prefixes, setting, row, passes, True, passes, digit_bits, tile_parts),
    )
    tl.store(cutoffs + row, cutoff, part == 0)
    for at in range(part, tiles, tl.num_programs(1)):
        x = _load_tile(logits + row * logits_stride, at, vocabulary, tile)
        tl.store(masses + row * tiles + at, tl.sum(_kept_weights(x, best, cutoff, setting), 0))


@triton.jit
def draw(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    maxima: tl.tensor,
    cutoffs: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    none: tl.constexpr,
    vocabulary: tl.constexpr,
    tile: tl.constexpr,
    tile_tiles: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: rows. Finds the tile in which the draw falls, and then the token in that tile."""
    row = tl.program_id(0).to(index)
    setting = settings + row * settings_stride
    tiles: tl.constexpr = (vocabulary + tile - 1) // tile
    best = _best(maxima, row, tiles, tile_tiles)
    every = tl.arange(0, tile_tiles)
    mass = tl.load(masses + row * tiles + every, every < tiles, 0.0)
    # A greedy row gives weight only to its best tokens, so a draw of 0 takes the first of them.
    uniform = tl.where(tl.load(setting + TEMPERATURE) > 0, tl.load(setting + UNIFORM), 0.0)
    target = uniform * tl.sum(mass, 0)
    at = _first_past(mass, target)
    x = _load_tile(logits + row * logits_stride, at, vocabulary, tile)
    weights = _kept_weights(x, best, tl.load(cutoffs + row), setting)
    token = at * tile + _first_past(weights, target - tl.sum(tl.where(every < at, mass, 0.0), 0))
    tl.store(tokens + row, tl.where(tl.abs(best) < float("inf"), token, none))


@triton.jit
def _cutoff(
    sums: tl.tensor,
    prefixes: tl.tensor,
    setting: tl.tensor,
    row: tl.tensor,
    done: tl.tensor,
    top_p: tl.constexpr,
    passes: tl.constexpr,
    digit_bits: tl.constexpr,
    tile_parts: tl.constexpr,
) -> tl.tensor:
    """The cutoff as far as `done` passes have found it, or the lowest key if the filter is off."""
    digits: tl.constexpr = 2**digit_bits
    part, parts, digit = tl.arange(0, tile_parts), tl.num_programs(1), tl.arange(0, digits)
    done = tl.where(_is_off(setting, top_p), 0, done)
    first, last = _first_pass(row, top_p, passes), tl.maximum(done - 1, 0)
    written = part < tl.where(done > 0, parts, 0)
    of_last = sums + ((first + last) * parts + part[:, None]) * digits + digit[None, :]
    kept = tl.sum(tl.load(of_last, written[:, None], 0.0), 0)
    if top_p:
        # The first digit of the first pass keeps everything that top-k has kept.
        total = tl.sum(tl.load(sums + (first * parts + part) * digits, written, 0.0), 0)
        wanted = tl.load(setting + TOP_P) * total
    else:
        wanted = tl.load(setting + TOP_K)
    chosen = tl.max(tl.where((kept >= wanted) & (kept > 0), digit, 0), 0)
    prefix = tl.where(done > 0, tl.load(prefixes + first + last, done > 0), LOWEST_KEY)
    # Keys are signed, so the first digit flips the sign bit. The others only set bits.
    return prefix ^ (chosen << (32 - (last + 1) * digit_bits))


@triton.jit
def _first_pass(row: tl.tensor, top_p: tl.constexpr, passes: tl.constexpr) -> tl.tensor:
    return (2 * row + (1 if top_p else 0)) * passes


@triton.jit
def _is_off(setting: tl.tensor, top_p: tl.constexpr) -> tl.tensor:
    keeps_all = tl.load(setting + TOP_P) >= 1 if top_p else tl.load(setting + TOP_K) <= 0
    return keeps_all | (tl.load(setting + TEMPERATURE) <= 0)


@triton.jit
def _load_tile(
    row: tl.tensor, at: tl.tensor, vocabulary: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    token = at * tile + tl.arange(0, tile)
    return tl.load(row + token, token < vocabulary, float("-inf"))


@triton.jit
def _best(
    maxima: tl.tensor, row: tl.tensor, tiles: tl.constexpr, tile_tiles: tl.constexpr
) -> tl.tensor:
    at = tl.arange(0, tile_tiles)
    return tl.max(tl.load(maxima + row * tiles + at, at < tiles, float("-inf")), 0)


@triton.jit
def _keys(x: tl.tensor) -> tl.tensor:
    """A 16-bit logit fills only the upper half of its key. -0 and +0 get the same key."""
    if x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True)
    else:
        bits = x.to(tl.int16, bitcast=True).to(tl.int32) << 16
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _weights(x: tl.tensor, best: tl.tensor, setting: tl.tensor) -> tl.tensor:
    """Probabilities, scaled so that the best token's is exactly 1."""
    logit, temperature = x.to(tl.float32), tl.load(setting + TEMPERATURE)
    weights = tl.exp((logit - best) / tl.where(temperature > 0, temperature, 1.0))
    return tl.where(logit == best, 1.0, tl.where(temperature > 0, weights, 0.0))


@triton.jit
def _kept_weights(
    x: tl.tensor, best: tl.tensor, cutoff: tl.tensor, setting: tl.tensor
) -> tl.tensor:
    weights = _weights(x, best, setting)
    return tl.where((_keys(x) >= cutoff) & (weights >= tl.load(setting + MIN_P)), weights, 0.0)


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first place at which the running sum exceeds `target`.

    Rounding may make that a place without weight, or none at all. So only places with weight count,
    and the last of them is the fallback.
    """
    place = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, place, 0), 0)
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), place, last), 0)
