// Averages bilinear samples over each bin of each region of interest. A thread computes one element of
// [regions, channels, bins down, bins across]. Vectors hold (x, y).

float bilinear(uint plane, vec2 point, vec2 size) {
    point = clamp(point, vec2(0.0), size - 1.0);
    uvec2 low = uvec2(point), high = min(low + 1, uvec2(size) - 1);
    vec2 weight = point - vec2(low);
    uint top = plane + low.y * args.strides[2], bottom = plane + high.y * args.strides[2];
    uint left = low.x * args.strides[3], right = high.x * args.strides[3];
    return mix(
        mix(read_image_at(top + left), read_image_at(top + right), weight.x),
        mix(read_image_at(bottom + left), read_image_at(bottom + right), weight.x),
        weight.y);
}

void main() {
    uint position = group * THREADS + thread, region = position;
    if (position >= args.count) return;
    vec2 bin;
    bin.x = float(fast_divmod(region, args.across));
    bin.y = float(fast_divmod(region, args.down));
    uint channel = fast_divmod(region, args.channels);
    float box[5];
    UNROLLED(i, 5) box[i] = read_regions(5 * region + i);

    vec2 size = vec2(args.width, args.height);
    precise vec2 corner = vec2(box[1], box[2]) * args.scale - args.shift;
    precise vec2 extent = vec2(box[3], box[4]) * args.scale - args.shift - corner;
    if (args.shift == 0.0) extent = max(extent, 1.0);
    extent = vec2(f32_divide(extent.x, float(args.across.value)), f32_divide(extent.y, float(args.down.value)));
    vec2 samples = args.samples != 0 ? vec2(args.samples) : max(ceil(extent), 0.0);
    vec2 start = corner + bin * extent, step = extent / max(samples, 1.0);

    // Samples far outside the image are zero and are skipped, so that a huge box takes no longer than the image.
    vec2 first = vec2(0.0), end = samples;
    if (args.samples == 0) {
        first = clamp(floor((-2.0 - start) / max(step, 0.5)), vec2(0.0), samples);
        end = min(samples, first + 2.0 * size + 16.0);
    }
    float sum = 0.0;
    if (!(box[0] > -1.0 && box[0] < float(args.images))) report_fault(args.fault);
    else if (is_finite(start.x + start.y + end.x + end.y)) {
        uint plane = uint(max(box[0], 0.0)) * args.strides[0] + channel * args.strides[1];
        uvec2 counts = uvec2(end - first);
        for (uint y = 0; y < counts.y; y++) {
            for (uint x = 0; x < counts.x; x++) {
                vec2 point = start + (first + vec2(x, y) + 0.5) * step;
                if (all(greaterThanEqual(point, vec2(-1.0))) && all(lessThanEqual(point, size))) {
                    sum += bilinear(plane, point, size);
                }
            }
        }
    }
    epilogue(position, float[](sum / max(samples.x * samples.y, 1.0)));
}
