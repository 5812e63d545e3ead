"""Triton kernels. `TritonBackend` launches them, and says what they return."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a parameter's annotation as its type on the device, so only compile-time constants have one.

import triton
import triton.language as tl


@triton.jit
def _encode_labels(labels, class_count, ignore_index, HAS_IGNORE_INDEX: tl.constexpr):
    """Return each label as int32, or -1 for `ignore_index` and -2 for one out of range."""
    labels = labels.to(tl.int64)
    codes = tl.where((labels >= 0) & (labels < class_count), labels, -2).to(tl.int32)
    if HAS_IGNORE_INDEX:
        codes = tl.where(labels == ignore_index, -1, codes)
    return codes


@triton.jit
def encode_labels(labels, codes, size, class_count, ignore_index, HAS_IGNORE_INDEX: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    block = _encode_labels(tl.load(labels + offsets, offsets < size, 0), class_count, ignore_index, HAS_IGNORE_INDEX)
    tl.store(codes + offsets, block.to(codes.dtype.element_ty), offsets < size)


@triton.jit
def _scan_classes(
    pointers,
    in_bounds,
    true_classes,
    true_scores,
    class_count,
    class_stride,
    HAS_RANK: tl.constexpr,
    HAS_SOFTMAX: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """Read the scores of `SAMPLES` samples once. Each lane keeps its own running values, which are reduced last."""
    tops = tl.full((SAMPLES, CLASSES), float("-inf"), tl.float32)
    top_starts = tl.zeros((SAMPLES, CLASSES), tl.int32)
    has_nan = tl.zeros((SAMPLES, CLASSES), tl.int1)
    ranks = tl.zeros((SAMPLES, CLASSES), tl.int32)
    exponentials = tl.zeros((SAMPLES, CLASSES), tl.float32)
    lows = tl.full((SAMPLES, CLASSES), float("inf"), tl.float32)
    sums = tl.zeros((SAMPLES, CLASSES), tl.float32)
    lanes = tl.arange(0, CLASSES)[None, :]
    pointers = pointers[:, None] + lanes.to(tl.int64) * class_stride
    for start in tl.range(0, class_count, CLASSES, loop_unroll_factor=3):
        mask = in_bounds[:, None] & (start + lanes < class_count)
        scores = tl.load(pointers, mask, float("-inf")).to(tl.float32)
        pointers += CLASSES * class_stride
        is_higher = scores > tops
        if HAS_RANK:
            is_tied_before = (scores == true_scores[:, None]) & (start + lanes < true_classes[:, None])
            ranks += ((scores > true_scores[:, None]) | is_tied_before).to(tl.int32)
        if HAS_SOFTMAX:
            # The sum is relative to the running maximum, so one exponential either adds to it or rescales it.
            ratios = tl.where(scores == tops, 1.0, tl.exp(-tl.abs(scores - tops)))
            exponentials = tl.where(is_higher, exponentials * ratios + 1, exponentials + ratios)
            lows = tl.where(mask, tl.minimum(lows, scores), lows)
            sums = tl.where(mask, sums + scores, sums)
        else:
            has_nan |= scores != scores
        top_starts = tl.where(is_higher, start, top_starts)
        tops = tl.where(is_higher, scores, tops)
    top_scores = tl.max(tops, 1)
    is_top = tops == top_scores[:, None]
    top_classes = tl.min(tl.where(is_top, top_starts + lanes, class_count), 1)
    total = tl.sum(exponentials * tl.where(is_top, 1.0, tl.exp(tops - top_scores[:, None])), 1)
    is_nan = (total != total) | (tl.max(has_nan.to(tl.int32), 1) > 0)
    total = tl.where(top_scores == float("-inf"), class_count, total)  # The padding tied with the scores.
    top_scores = tl.where(is_nan, float("nan"), top_scores)
    return top_classes, top_scores, tl.sum(ranks, 1), tl.log(total), tl.min(lows, 1), tl.sum(sums, 1)


@triton.jit
def summarize_classes(
    scores,
    labels,
    records,
    sample_count,
    class_count,
    plane_stride,
    class_stride,
    sample_stride,
    ignore_index,
    HAS_IGNORE_INDEX: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    block_count = tl.cdiv(sample_count, SAMPLES)
    plane = (tl.program_id(0) // block_count).to(tl.int64)
    samples = tl.program_id(0) % block_count * SAMPLES + tl.arange(0, SAMPLES)
    in_bounds, rows = samples < sample_count, plane * sample_count + samples
    codes = _encode_labels(tl.load(labels + rows, in_bounds, 0), class_count, ignore_index, HAS_IGNORE_INDEX)
    pointers = scores + plane * plane_stride + samples.to(tl.int64) * sample_stride
    true_scores = tl.load(pointers + tl.maximum(codes, 0).to(tl.int64) * class_stride, in_bounds, 0).to(tl.float32)
    top_classes, top_scores, ranks, log_sums, lows, sums = _scan_classes(
        pointers,
        in_bounds,
        codes,
        true_scores,
        class_count,
        class_stride,
        FIELD_COUNT == 4 or FIELD_COUNT == 8,
        FIELD_COUNT >= 7,
        SAMPLES,
        CLASSES,
    )
    fields = records + rows * FIELD_COUNT
    tl.store(fields, codes.to(tl.float32), in_bounds)
    tl.store(fields + 1, top_classes.to(tl.float32), in_bounds)
    tl.store(fields + 2, top_scores, in_bounds)
    if FIELD_COUNT >= 7:
        tl.store(fields + 3, true_scores, in_bounds)
        tl.store(fields + 4, log_sums, in_bounds)
        tl.store(fields + 5, lows, in_bounds)
        tl.store(fields + 6, sums, in_bounds)
    if FIELD_COUNT == 4 or FIELD_COUNT == 8:
        tl.store(fields + FIELD_COUNT - 1, ranks.to(tl.float32), in_bounds)


@triton.jit
def count_class_pairs(
    scores,
    labels,
    counts,
    sample_count,
    class_count,
    plane_stride,
    class_stride,
    sample_stride,
    ignore_index,
    HAS_IGNORE_INDEX: tl.constexpr,
    BINS: tl.constexpr,
    REPEATS: tl.constexpr,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    block_count = tl.cdiv(sample_count, SAMPLES * REPEATS)
    plane = (tl.program_id(0) // block_count).to(tl.int64)
    histogram = tl.zeros((BINS,), tl.int32)
    for repeat in range(REPEATS):
        samples = (tl.program_id(0) % block_count * REPEATS + repeat) * SAMPLES + tl.arange(0, SAMPLES)
        in_bounds = samples < sample_count
        block = tl.load(labels + plane * sample_count + samples, in_bounds, 0)
        codes = tl.where(in_bounds, _encode_labels(block, class_count, ignore_index, HAS_IGNORE_INDEX), -1)
        pointers = scores + plane * plane_stride + samples.to(tl.int64) * sample_stride
        top_classes, top_scores, _, _, _, _ = _scan_classes(
            pointers, in_bounds, codes, codes, class_count, class_stride, False, False, SAMPLES, CLASSES
        )
        predictions = tl.where(top_scores == top_scores, top_classes, class_count)
        histogram += tl.histogram((codes + 2) * (class_count + 1) + predictions, BINS)
    tl.atomic_add(counts + tl.arange(0, BINS), histogram.to(tl.int64), histogram > 0, "relaxed")


@triton.jit
def sum_moments(predictions, targets, records, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(predictions + offsets, offsets < size, 0).to(tl.float32)
    y = tl.load(targets + offsets, offsets < size, float("nan")).to(tl.float32)
    is_valid = y == y
    count = tl.sum(is_valid.to(tl.int32), 0)
    # Sums around one of the block's own values lose no precision to an offset.
    x_pivot = tl.where(count > 0, tl.max(tl.where(is_valid, x, float("-inf")), 0), 0.0).to(tl.float64)
    y_pivot = tl.where(count > 0, tl.max(tl.where(is_valid, y, float("-inf")), 0), 0.0).to(tl.float64)
    errors = tl.where(is_valid, x.to(tl.float64) - y.to(tl.float64), 0.0)
    dx = tl.where(is_valid, x.to(tl.float64) - x_pivot, 0.0)
    dy = tl.where(is_valid, y.to(tl.float64) - y_pivot, 0.0)
    x_sum, y_sum, divisor = tl.sum(dx, 0), tl.sum(dy, 0), tl.maximum(count, 1).to(tl.float64)
    fields = records + tl.program_id(0).to(tl.int64) * 9
    tl.store(fields, count.to(tl.float64))
    tl.store(fields + 1, tl.sum((is_valid & (x != x)).to(tl.int32), 0).to(tl.float64))
    tl.store(fields + 2, x_pivot + x_sum / divisor)
    tl.store(fields + 3, y_pivot + y_sum / divisor)
    tl.store(fields + 4, tl.sum(dx * dx, 0) - x_sum * x_sum / divisor)
    tl.store(fields + 5, tl.sum(dy * dy, 0) - y_sum * y_sum / divisor)
    tl.store(fields + 6, tl.sum(dx * dy, 0) - x_sum * y_sum / divisor)
    tl.store(fields + 7, tl.sum(errors * errors, 0))
    tl.store(fields + 8, tl.sum(tl.abs(errors), 0))


@triton.jit
def count_true(
    mask, counts, row_count, size, row_stride, stride, REPEATS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    block_count = tl.cdiv(size, BLOCK * REPEATS)
    rows = tl.program_id(0) // block_count * ROWS + tl.arange(0, ROWS)
    totals = tl.zeros((ROWS, BLOCK), tl.int32)
    for repeat in range(REPEATS):
        offsets = (tl.program_id(0).to(tl.int64) % block_count * REPEATS + repeat) * BLOCK + tl.arange(0, BLOCK)
        in_bounds = (rows < row_count)[:, None] & (offsets < size)[None, :]
        totals += tl.load(mask + rows[:, None].to(tl.int64) * row_stride + offsets[None, :] * stride, in_bounds, 0)
    tl.atomic_add(counts + rows, tl.sum(totals, 1).to(tl.int64), rows < row_count, "relaxed")


@triton.jit
def count_between_edges(keys, edges, starts, counts, size, step_count, BLOCK: tl.constexpr):
    block_count = tl.cdiv(size, BLOCK)
    row = tl.program_id(0) // block_count
    offsets = tl.program_id(0).to(tl.int64) % block_count * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(keys + row.to(tl.int64) * size + offsets, offsets < size, 1)
    stop = tl.load(starts + row + 1).to(tl.int32)
    slots = tl.zeros((BLOCK,), tl.int32) + tl.load(starts + row).to(tl.int32)
    for step in range(step_count):  # A binary search for the first edge that is not below each key.
        candidates = tl.minimum(slots + (1 << (step_count - 1 - step)), stop)
        slots = tl.where(tl.load(edges + candidates - 1) < block, candidates, slots)
    is_counted = (slots < stop) & (block & 1 == 0)
    is_tied = tl.load(edges + slots, is_counted, 0) - 1 == block
    tl.atomic_add(counts + 2 * slots.to(tl.int64) + is_tied, 1, is_counted, "relaxed")
