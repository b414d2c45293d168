// Winograd's F(4, 3) along one axis: four outputs of a three-tap filter from six products.
// The points are 0, +-A, +-B and infinity. These lose far fewer digits than the usual 1 and 2.

const float A = 0.625, B = 1.5, AA = A * A, BB = B * B;

#define Run vec2
Run as_run(float values[WIDTH]) { return Run(values[0], values[1]); }
void store_run(uint position, Run run) { epilogue(position, float[](run.x, run.y)); }

Run[6] transform_inputs(Run d[6]) {
    Run even_a = d[4] - BB * d[2], odd_a = A * (d[3] - BB * d[1]);
    Run even_b = d[4] - AA * d[2], odd_b = B * (d[3] - AA * d[1]);
    Run first = AA * BB * d[0] - (AA + BB) * d[2] + d[4], last = AA * BB * d[1] - (AA + BB) * d[3] + d[5];
    return Run[](first, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, last);
}

Run[6] transform_taps(Run g[3]) {
    const float BY_A = 0.5 / (AA * (AA - BB)), BY_B = 0.5 / (BB * (BB - AA));
    Run even_a = BY_A * (g[0] + AA * g[2]), odd_a = BY_A * A * g[1];
    Run even_b = BY_B * (g[0] + BB * g[2]), odd_b = BY_B * B * g[1];
    return Run[](g[0] * (1.0 / (AA * BB)), even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[2]);
}

Run[4] transform_products(Run m[6]) {
    Run even_a = m[1] + m[2], odd_a = A * (m[1] - m[2]), even_b = m[3] + m[4], odd_b = B * (m[3] - m[4]);
    return Run[](m[0] + even_a + even_b, odd_a + odd_b, AA * even_a + BB * even_b, AA * odd_a + BB * odd_b + m[5]);
}

// Applies a transform to the rows of `grid` and then to its columns. `action` sees y, x and value.
#define BOTH_WAYS(transform, grid, from, to, action) { \
    Run rows[from][to]; \
    UNROLLED(y, from) rows[y] = transform(grid[y]); \
    UNROLLED(x, to) { \
        Run column[from]; \
        UNROLLED(y, from) column[y] = rows[y][x]; \
        Run values[to] = transform(column); \
        UNROLLED(y, to) { Run value = values[y]; action; } \
    } \
}
