// Sums and maxima over each run of LANES threads, through shared memory, so that no subgroup width matters.
// Every thread of the workgroup must call them, and each receives its run's result. LANE_VALUE is the type.

const uint GATHERERS = min(LANES, 16);
shared LANE_VALUE lane_values[THREADS];
shared LANE_VALUE lane_parts[THREADS / LANES * GATHERERS];

#define DECLARE_OVER_LANES(name, combine) \
    LANE_VALUE name(LANE_VALUE value) { \
        if (LANES == 1) return value; \
        uint run = thread / LANES, lane = thread % LANES; \
        if (LANES > GATHERERS) lane_values[thread] = value; \
        barrier(); \
        if (lane < GATHERERS) { \
            UNROLLED(i, LANES / GATHERERS - 1) value = combine(value, lane_values[thread + (i + 1) * GATHERERS]); \
            lane_parts[run * GATHERERS + lane] = value; \
        } \
        barrier(); \
        value = lane_parts[run * GATHERERS]; \
        UNROLLED(i, GATHERERS - 1) value = combine(value, lane_parts[run * GATHERERS + i + 1]); \
        return value; \
    }
#define PLUS(a, b) a + b
DECLARE_OVER_LANES(sum_over_lanes, PLUS)
DECLARE_OVER_LANES(max_over_lanes, max)
