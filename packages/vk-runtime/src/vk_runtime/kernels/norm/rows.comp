// Normalises each row: layer norm, RMS norm, softmax or its logarithm, as MODE says. LANES threads share a row.
// Each keeps HELD runs of WIDTH elements in registers or, where HELD is 0 for a long row, reads them anew in each pass.

#define LANE_VALUE float
#include "../core/lanes.glsl"

#define LAYER_NORM 0
#define RMS_NORM 1
#define SOFTMAX 2
#define SAFE_SOFTMAX 3
#define LOG_SOFTMAX 4

#if HELD
float held[HELD][WIDTH];
#define EACH_RUN(action) UNROLLED(i, HELD) { \
    uint column = (i * LANES + thread % LANES) * WIDTH; \
    if (column < args.row_length) { float x[WIDTH] = held[i]; action } \
}
#else
#define EACH_RUN(action) \
for (uint column = thread % LANES * WIDTH; column < args.row_length; column += LANES * WIDTH) { \
    float x[WIDTH]; \
    read_source(start + column, x); \
    action \
}
#endif
#define EACH(action) EACH_RUN(UNROLLED(e, WIDTH) action;)
#define STORE_ROW(expression) if (row < args.rows) EACH_RUN(UNROLLED(e, WIDTH) x[e] = expression; epilogue(start + column, x);)

void main() {
    uint row = group * (THREADS / LANES) + thread / LANES, start = min(row, args.rows - 1) * args.row_length;
#if HELD
    UNROLLED(i, HELD) read_source(start + min((i * LANES + thread % LANES) * WIDTH, args.row_length - WIDTH), held[i]);
#endif
    float centre = 0.0, total = 0.0;
#if MODE <= RMS_NORM
#if MODE == LAYER_NORM
    EACH(centre += x[e])
    centre = sum_over_lanes(centre) / float(args.row_length);
#endif
    EACH(total += (x[e] - centre) * (x[e] - centre))
    float scale = inversesqrt(sum_over_lanes(total) / float(args.row_length) + args.epsilon);
    STORE_ROW((x[e] - centre) * scale)
#else
    centre = -INFINITY;
    EACH(centre = max(centre, x[e]))
    centre = max_over_lanes(centre);
    if (MODE == SAFE_SOFTMAX) centre = max(centre, -LARGEST_FLOAT);
    EACH(total += exp(x[e] - centre))
    total = sum_over_lanes(total);
#if MODE == LOG_SOFTMAX
    float shift = log(total);
    STORE_ROW(x[e] - centre - shift)
#else
    float scale = MODE == SAFE_SOFTMAX && total == 0.0 ? 0.0 : 1.0 / total;
    STORE_ROW(exp(x[e] - centre) * scale)
#endif
#endif
}
