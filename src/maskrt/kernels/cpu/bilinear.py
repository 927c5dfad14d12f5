"""Bilinear interpolation of RGB pixels in LLVM's portable vector types.

The compiler does not vectorise this by itself, because each pixel has its own source address.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8  # output pixels for each call
LOAD_BYTES = 8  # read at each offset: two pixels, and two bytes that are ignored

_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))


@intrinsic
def interpolate_pixels(
    typing_context: Any, rows: Any, y_weights: Any, offsets: Any, x_weights: Any, planes: Any
) -> Any:
    """Write LANES pixels to each of three `planes`. All but `y_weights` are addresses.

    `rows` and `y_weights` are pairs. `offsets` has each pixel's byte offset into a row, as uint32,
    and `x_weights` its two weights, as int16. Weights have 11 bits, and rounding is OpenCV's.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, y_weights, offsets, x_weights, planes = arguments

        def load(address: Any, value_type: Any) -> Any:
            pointer = builder.inttoptr(address, value_type.as_pointer())
            return builder.load(pointer, align=1, typ=value_type)

        def select_lanes(vector: Any, indices: Any) -> Any:
            indices = ir.VectorType(_INT32, len(indices))(list(indices))
            return builder.shuffle_vector(vector, vector, indices)

        def shift_right(vector: Any, bit_count: int) -> Any:
            return builder.lshr(vector, vector.type(bit_count))

        lanes, lane_pairs = ir.VectorType(_INT32, LANES), ir.VectorType(_INT32, 2 * LANES)
        x_weights = builder.sext(load(x_weights, ir.VectorType(_INT16, 2 * LANES)), lane_pairs)
        offsets = [
            builder.zext(load(builder.add(offsets, _INT64(4 * lane)), _INT32), _INT64)
            for lane in range(LANES)
        ]
        sums = [lanes(2)] * 3
        for side in range(2):
            row, words = builder.extract_value(rows, side), ir.VectorType(_INT64, LANES)(None)
            for lane, offset in enumerate(offsets):
                word = load(builder.add(row, offset), _INT64)
                words = builder.insert_element(words, word, _INT32(lane))
            source = builder.bitcast(words, ir.VectorType(_INT8, LOAD_BYTES * LANES))
            y_weight = builder.trunc(builder.extract_value(y_weights, side), _INT32)
            y_weight = builder.insert_element(lanes(None), y_weight, _INT32(0))
            # The masks change no value. They prove that 16-bit multiplications suffice.
            y_weight = builder.and_(select_lanes(y_weight, [0] * LANES), lanes(0x7FFF))
            for channel in range(3):
                starts = range(channel, LOAD_BYTES * LANES, LOAD_BYTES)
                pairs = select_lanes(source, [start + step for start in starts for step in (0, 3)])
                products = builder.mul(builder.zext(pairs, lane_pairs), x_weights)
                total = builder.add(
                    *(select_lanes(products, range(i, 2 * LANES, 2)) for i in (0, 1))
                )
                total = builder.and_(shift_right(total, 4), lanes(0x7FFF))
                total = shift_right(builder.mul(total, y_weight), 16)
                sums[channel] = builder.add(sums[channel], total)
        for channel, total in enumerate(sums):
            pixels = builder.trunc(shift_right(total, 2), ir.VectorType(_INT8, LANES))
            address = builder.extract_value(planes, channel)
            builder.store(pixels, builder.inttoptr(address, pixels.type.as_pointer()), align=1)

    pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
    return types.void(pair, pair, types.int64, types.int64, triple), generate_code
