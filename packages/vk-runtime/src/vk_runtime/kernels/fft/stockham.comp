// One pass of a mixed-radix Stockham FFT along the middle dimension of [outer, length, inner].
//
// Earlier passes have left transforms of `done` points, and this one joins `radix` of those into one of `span` points.
// A thread computes one output from `radix` inputs, so any radix is served, and no pass needs a bit reversal.
// With HERMITIAN the source holds only the first half of a real signal's spectrum.

vec2 input_at(uint outer, uint place, uint inner) {
    bool mirrored = HERMITIAN != 0 && 2 * place > args.points;
    uint position = (outer * args.inputs + (mirrored ? args.points - place : place)) * args.inner.value + inner;
#if REAL_SOURCE
    return vec2(read_source(position), 0.0);
#else
    return read_source(position) * vec2(1.0, mirrored ? -1.0 : 1.0);
#endif
}

const uint POWERS = 8;

vec2 times(vec2 x, vec2 y) { return y.x * x + y.y * vec2(-x.y, x.x); }

// The phase is an integer modulo `span`, so that its angle is exact to one rounding.
vec2 twiddle_at(uint phase) {
    float angle = float(int(2 * phase > args.span.value ? phase - args.span.value : phase)) * args.turn;
    return vec2(f32_cos(angle), f32_sin(angle));
}

void main() {
    uint position = group * THREADS + thread, outer = position;
    if (position >= args.count) return;
    uint inner = fast_divmod(outer, args.inner), transform = fast_divmod(outer, args.outputs);
    uint frequency = fast_divmod(transform, args.span), within = frequency;
    uint place = transform * args.done.value + fast_divmod(within, args.done);

    // Each twiddle is the last one turned by a step. Every POWERS terms it is computed afresh, before errors add up.
    vec2 sum = input_at(outer, place, inner), step = twiddle_at(frequency), twiddle = vec2(1.0, 0.0);
    uint phase = 0;
    for (uint term = 1; term < args.radix; term++) {
        phase += frequency;
        if (phase >= args.span.value) phase -= args.span.value;
        if (term % POWERS == 0) twiddle = twiddle_at(phase);
        else twiddle = times(twiddle, step);
        sum += times(input_at(outer, place + term * args.spacing, inner), twiddle);
    }
    epilogue(position, vec2[](sum * args.scale));
}
