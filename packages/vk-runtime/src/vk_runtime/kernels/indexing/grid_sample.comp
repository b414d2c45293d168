// Samples an image of DIMS dimensions at a grid's coordinates, from TAPS neighbours along each: 1 for nearest, 2 for
// linear and 4 for cubic. Each thread computes WIDTH channels of one point. Dimensions count from the innermost.

// Brings a coordinate inside the image, unless the padding is zeros.
float confined(float x, float size) {
#if REFLECTS
    float low = args.aligned != 0 ? 0.0 : -0.5, span = args.aligned != 0 ? size - 1.0 : size;
    x = span == 0.0 ? 0.0 : low + span - abs(f32_fmod(abs(x - low), 2.0 * span) - span);
#endif
    return ZEROS != 0 ? x : is_nan(x) ? 0.0 : clamp(x, 0.0, size - 1.0);
}

float tap_weight(float distance) {
    const float a = -0.75;
    if (TAPS < 4) return TAPS == 1 ? 1.0 : 1.0 - distance;
    if (distance <= 1.0) return ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0;
    return ((a * distance - 5.0 * a) * distance + 8.0 * a) * distance - 4.0 * a;
}

void main() {
    uint position = (group * THREADS + thread) * WIDTH;
    if (position >= args.count) return;
    uint base = locate(args.base, position), point = locate(args.point, position), offsets[DIMS][TAPS];
    float weights[DIMS][TAPS];
    bool inside[DIMS][TAPS];
    UNROLLED(dim, DIMS) {
        float size = float(args.sizes[dim]), given = read_grid_at(point + dim * args.coordinate_stride);
        precise float x = args.aligned != 0 ? (given + 1.0) * 0.5 * (size - 1.0) : ((given + 1.0) * size - 1.0) * 0.5;
        if (TAPS < 4) x = confined(x, size);
        UNROLLED(tap, TAPS) {
            float place = TAPS == 1 ? roundEven(x) : floor(x) + float(int(tap) + 1 - TAPS / 2);
            weights[dim][tap] = tap_weight(abs(x - place));
            if (TAPS == 4) place = confined(place, size);
            inside[dim][tap] = is_finite(place) && place >= 0.0 && place < size;
            offsets[dim][tap] = min(uint(place), args.sizes[dim] - 1) * args.strides[dim];
        }
    }

    float total[WIDTH];
    UNROLLED(lane, WIDTH) total[lane] = 0.0;
    UNROLLED(corner, TAPS * TAPS * (DIMS == 3 ? TAPS : 1)) {
        uvec3 taps = uvec3(corner, corner / TAPS, corner / (TAPS * TAPS)) % TAPS;
        uint offset = base;
        float weight = 1.0;
        bool present = true;
        UNROLLED(dim, DIMS) {
            offset += offsets[dim][taps[dim]];
            weight *= weights[dim][taps[dim]];
            present = present && inside[dim][taps[dim]];
        }
        uvec2 bits[WIDTH];
        load_adjacent(element(args.source, offset, SIZE), SIZE, bits);
        UNROLLED(lane, WIDTH) total[lane] += present ? weight * DECODE(bits[lane]) : 0.0;
    }
    epilogue(position, total);
}
