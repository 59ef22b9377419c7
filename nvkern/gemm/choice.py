"""Which kernel and tile run a product. The figures are microseconds on an H100; only their ratios matter."""

from collections.abc import Iterable, Iterator
from itertools import chain, product

from nvkern.formats import ceil_div
from nvkern.gemm import mma, wgmma
from nvkern.gemm.product import BITS, DENSE_FORMATS, Format, Product
from nvkern.gemm.wgmma import Flat, Narrow, Wide
from nvkern.plan import Plan
from nvkern.runtime.gpu import Gpu
from nvkern.runtime.sources import Variant

# A K step of one tile, by its width. Decoding weights or adding up FP8 sums costs a narrower tile more.
_NARROW_STEP_US = {16: 0.22, 32: 0.23, 64: 0.27, 128: 0.37}
_WIDE_STEP_US = {128: 0.37, 192: 0.51, 256: 0.66}
_DENSE_WIDE_STEP_US = {128: 0.345, 192: 0.5, 256: 0.66}
_SPLITS = (1, 2, 3, 4, 6, 8)
_LEAST_SPLIT_STEPS = 3
_SHORT_STEPS = 14
_OTHER_CANDIDATES = 5


def choose(p: Product, gpu: Gpu) -> Iterator[Plan]:
    """The candidates, with the default first."""
    if p.k == 0:
        return iter([mma.tiled_plan(p)])
    return _hopper_plans(p, gpu) if gpu.has_wgmma else _portable_plans(p, gpu)


def _portable_plans(p: Product, gpu: Gpu) -> Iterator[Plan]:
    if p.m <= 64:
        yield from mma.small_plans(p, gpu)
    yield mma.tiled_plan(p)
    if 64 < p.m <= 256:
        yield next(mma.small_plans(p, gpu))


def _hopper_plans(p: Product, gpu: Gpu) -> Iterator[Plan]:
    flats = [flat for flat in map(Flat, wgmma.flat_widths(p.format)) if p.m <= 256 or flat.blocks(p) <= gpu.sms]
    flats.sort(key=lambda tiling: not _prefers_flat(p, gpu, tiling))
    flat, ranked = (tiling.plan(p, gpu) for tiling in flats), _ranked_plans(p, gpu)
    small = mma.small_plans(p, gpu) if p.m <= _small_tokens(p.format) else ()
    if _prefers_small(p, gpu):
        return chain(small, ranked, flat)
    return chain(flat, ranked, small) if flats and _prefers_flat(p, gpu, flats[0]) else chain(ranked, small, flat)


def variants(formats: Iterable[Format], gpu: Gpu) -> Iterator[Variant]:
    yield mma.tiled_kernel(DENSE_FORMATS[0])  # for K = 0
    for form in formats:
        tokens = _small_tokens(form) if gpu.has_wgmma else 16
        yield from (mma.small_kernel(form, groups) for groups in range(1, tokens // 8 + 1))
        yield from wgmma.variants(form) if gpu.has_wgmma else [mma.tiled_kernel(form)]


def _small_tokens(form: Format) -> int:
    """Above 8 tokens, the small-M kernel loses to FP8 wgmma."""
    return 8 if wgmma.step_k(form) == 128 else 16


def _prefers_small(p: Product, gpu: Gpu) -> bool:
    if p.m > _small_tokens(p.format):
        return False
    if BITS[p.format.b] < 16 or p.n * p.k <= 2**22 or p.k < 2048:
        return True
    # Each block reads all the tokens. Dense weights gain from wgmma's deep ring, but only if it can fill early.
    blocks = ceil_div(p.n, mma.SMALL_TILE_N)
    if p.constant_b:
        return p.m <= 8 and blocks > gpu.sms and mma.evenness(blocks, gpu) > 0.9
    return p.m <= 8 or gpu.sms < blocks <= 4 * gpu.sms


def _prefers_flat(p: Product, gpu: Gpu, tiling: Flat) -> bool:
    """It has no sums to exchange, which counts most with many tokens. But its ring holds few weights to load early."""
    has_many_tokens, is_late = p.m > 32, not p.constant_b
    is_one_row = p.m <= wgmma.TILE_ROWS
    least_share = 0.65 if has_many_tokens and is_late and is_one_row else 0.85
    fills_one_wave = least_share * gpu.sms <= tiling.blocks(p) <= gpu.sms
    return p.m > 8 and fills_one_wave and (has_many_tokens or is_late) and (is_one_row or tiling.width == 32)


def _ranked_plans(p: Product, gpu: Gpu) -> Iterator[Plan]:
    tilings: list[Narrow | Wide] = [*_narrow_tilings(p, gpu), *_wide_tilings(p, gpu)]
    best, *others = sorted(tilings, key=lambda tiling: _cost_us(p, gpu, tiling))
    if isinstance(best, Narrow) and best.width <= 64:
        shares = _shares_sms(p, gpu, best)
        alone, shared = best, Narrow(best.width, best.splits, 2)
        # Decoding a narrow step is a chain of latencies, which a second block on the SM hides.
        if wgmma.dequantises(p.format) and best.width <= 32 and 1 < best.splits <= 4 and _steps(p, best) > _SHORT_STEPS:
            shares, shared = True, Narrow(best.width, 2 * best.splits, 2)
        best, other = (shared, alone) if shares else (alone, shared)
        others.insert(0, other)
    # The wide ones are all offered, so that a tuned one stays on offer through its range of token counts.
    others = [tiling for rank, tiling in enumerate(others) if rank < _OTHER_CANDIDATES or isinstance(tiling, Wide)]
    return (tiling.plan(p, gpu) for tiling in [best, *others])


def _narrow_tilings(p: Product, gpu: Gpu) -> Iterator[Narrow]:
    widths = wgmma.narrow_widths(p.format)
    covering = min((width for width in widths if width >= p.m), default=widths[-1])
    for width in {covering, min(covering, 64)}:
        for splits in _SPLITS:
            tiling = Narrow(width, splits, 1)
            # A cluster lies within one group of 16 or 18 SMs, so the larger ones leave some of them idle.
            usable_sms = gpu.sms if splits <= 2 else gpu.sms * 0.85
            if splits == 1 or (tiling.blocks(p) <= usable_sms and _steps(p, tiling) >= _LEAST_SPLIT_STEPS):
                yield tiling


def _wide_tilings(p: Product, gpu: Gpu) -> Iterator[Wide]:
    if p.m > 64 and wgmma.can_go_wide(p):
        widths = wgmma.wide_widths(p.format)
        for width, cluster in product(widths, (2, 1)):
            yield Wide(width, cluster)
            with_tails = (Wide(width, cluster, tail) for tail in widths if tail < width)
            yield from (tiling for tiling in with_tails if len(tiling.parts(p, gpu)) == 2)


def _steps(p: Product, tiling: Narrow | Wide) -> float:
    return ceil_div(p.k, wgmma.step_k(p.format)) / (tiling.splits if isinstance(tiling, Narrow) else 1)


def _wide_cost_us(p: Product, gpu: Gpu, tiling: Wide) -> float:
    steps, steps_us = _steps(p, tiling), _DENSE_WIDE_STEP_US if BITS[p.format.b] == 16 else _WIDE_STEP_US
    if p.format.scale == "Fp32Scale" and not wgmma.has_tile_scales(p):
        steps *= 1.4  # each sum has a scale of its own
    total = 6.2 if tiling.tail else 2.2  # between two launches, the SMs run empty
    for part in tiling.parts(p, gpu):
        waves = ceil_div(part.down * part.across * tiling.cluster, gpu.sms)
        total += waves * (steps * steps_us[part.width] + part.width / 128)
    return total * (1.03 if tiling.cluster == 1 else 1)  # multicast saves power


def _cost_us(p: Product, gpu: Gpu, tiling: Narrow | Wide) -> float:
    if isinstance(tiling, Wide):
        return _wide_cost_us(p, gpu, tiling)
    waves, steps, step_us = ceil_div(tiling.blocks(p), gpu.sms), _steps(p, tiling), _NARROW_STEP_US[tiling.width]
    if not wgmma.dequantises(p.format):
        # These steps are bound by L2, which serves neighbouring blocks faster when they read the same part of K.
        step_us = (step_us if tiling.width == 128 else _NARROW_STEP_US[32]) * (1.25 if tiling.splits > 1 else 1)
        if tiling.splits == 1 and p.m > tiling.width:
            step_us *= 1 + steps / 4000  # over a long K, they drift apart
        if p.format.scale == "Fp32Scale" and tiling.width >= 64:
            step_us *= 1.6  # no wgmma runs while a step's sums are scaled
    return waves * (steps * step_us + 3 + 0.015 * tiling.width)  # nothing hides a narrow block's start and end


def _shares_sms(p: Product, gpu: Gpu, tiling: Narrow) -> bool:
    """Whether to leave half of each SM free, so that the next block or kernel can start beside this one."""
    if BITS[p.format.b] == 16:
        # Half a ring will do with nothing to load early, or where it saves a second wave.
        has_two_waves = tiling.blocks(p) > gpu.sms and tiling.width >= 32
        return (has_two_waves or not p.constant_b) and p.m <= 64 and tiling.splits <= 4
    if tiling.blocks(p) > gpu.sms:
        return wgmma.dequantises(p.format) and tiling.width == 64
    is_short = _steps(p, tiling) <= _SHORT_STEPS and wgmma.dequantises(p.format)
    return is_short or (p.m > tiling.width and tiling.splits > 1)
