// Implicit im2col: loads a convolution's input as the A of a GEMM. A batch is a group of channels, a row is an output
// position, and K runs over the filter's taps, with the channel innermost. Axes are listed innermost first.

#include "elements.glsl"

// Coordinates wrap below zero, so that one unsigned comparison tests both ends.
struct OWN(Row) { uint offset; uint corner[OWN(AXES)]; };

OWN(Row) OWN(row)(uint batch, uint position) {
    OWN(Row) row;
    row.offset = batch * args.OWN(channels).value * args.OWN(channel_stride);
    UNROLLED(axis, OWN(AXES)) {
        uint coordinate = fast_divmod(position, args.OWN(outputs)[axis]);
#if OWN(TRANSPOSED)
        row.corner[axis] = coordinate + args.OWN(padding)[axis];
#else
        row.corner[axis] = coordinate * args.OWN(steps)[axis] - args.OWN(padding)[axis];
        row.offset += row.corner[axis] * args.OWN(strides)[axis];
#endif
    }
    row.offset += position * args.OWN(image_stride);
    return row;
}

// Whether the element lies in the image and not in its padding.
bool OWN(find)(OWN(Row) row, uint k, out uint offset) {
    uint shift = fast_divmod(k, args.OWN(channels)) * (OWN(ALIGNED) == 1 ? 1 : args.OWN(channel_stride));
    bool inside = true;
    UNROLLED(axis, OWN(AXES)) {
        uint reach = (axis + 1 < OWN(AXES) ? fast_divmod(k, args.OWN(taps)[axis]) : k) * args.OWN(dilation)[axis];
#if OWN(TRANSPOSED)
        uint coordinate = row.corner[axis] - reach;
        bool hit = fast_divmod(coordinate, args.OWN(steps)[axis]) == 0;
        inside = inside && hit && reach <= row.corner[axis] && coordinate < args.OWN(sizes)[axis];
        shift += coordinate * args.OWN(strides)[axis];
#else
        bool within = row.corner[axis] + reach < args.OWN(sizes)[axis];
        inside = inside && within;
        shift += reach * args.OWN(strides)[axis];
#endif
    }
    offset = row.offset + shift;
    return inside;
}

OWN(Chunk) OWN(fetch)(OWN(Row) row, uint k) {
    OWN(Chunk) chunk = OWN(zeros)();
    uint offset;
#if OWN(ALIGNED)
    if (OWN(find)(row, k, offset)) chunk = OWN(load_aligned)(offset);
#else
    UNROLLED(lane, 8) {
        if (OWN(find)(row, k + lane, offset) && k + lane < args.k) OWN(load_one)(chunk, lane, offset);
    }
#endif
    return chunk;
}
