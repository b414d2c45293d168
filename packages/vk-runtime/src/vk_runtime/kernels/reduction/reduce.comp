// Combines TERM, a formula in x and y, over `steps` elements for each of `count` outputs, in `splits` partial results.
//
// A workgroup is a tile of `lanes` threads along the steps by THREADS / lanes outputs. Neighbouring threads read
// neighbouring memory: the source is [count, steps], or [steps, count] if ACROSS, where each thread then
// keeps WIDTH outputs.

const uint KEPT = ACROSS != 0 ? WIDTH : 1, TAKEN = WIDTH / KEPT;
shared Total totals[KEPT][THREADS];

void read_terms(uint target, uint step, out Total terms[WIDTH]) {
    uint position = ACROSS != 0 ? step * args.count + target : target * args.steps + step;
    Source values[WIDTH];
    read_source(position, values);
#if PAIRED
    Other others[WIDTH];
    read_other(position, others);
#endif
    UNROLLED(i, WIDTH) {
        Operand x = TO_OPERAND(values[i]);
#if PAIRED
        Operand y = TO_OPERAND(others[i]);
#endif
#if NUMBERED
        terms[i] = TERM ? int(step + i % TAKEN) : 0x7fffffff;
#else
        terms[i] = TO_TOTAL(TERM);
#endif
    }
}

Total combined(Total a, Total b) { return COMBINE; }

void main() {
    uint lanes = 1u << args.lane_bits, columns = THREADS >> args.lane_bits, spacing = ACROSS != 0 ? columns : 1;
    uint lane = ACROSS != 0 ? thread >> findLSB(columns) : thread & lanes - 1;
    uint column = ACROSS != 0 ? thread & columns - 1 : thread >> args.lane_bits;
    uint tile = group, split = fast_divmod(tile, args.splits), target = (tile * columns + column) * KEPT;

    Total total[WIDTH], terms[WIDTH];
    UNROLLED(i, WIDTH) total[i] = IDENTITY;
    uint end = target < args.count ? min((split + 1) * args.split_length, args.steps) : 0;
    for (uint step = split * args.split_length + lane * TAKEN; step < end; step += lanes * TAKEN) {
        read_terms(target, step, terms);
        UNROLLED(i, WIDTH) total[i] = combined(total[i], terms[i]);
    }
    UNROLLED(i, TAKEN - 1) total[0] = combined(total[0], total[i + 1]);

    for (uint active_lanes = lanes / 2; active_lanes != 0; active_lanes /= 2) {
        if (lane >= active_lanes && lane < 2 * active_lanes) UNROLLED(i, KEPT) totals[i][thread] = total[i];
        barrier();
        if (lane < active_lanes) {
            UNROLLED(i, KEPT) total[i] = combined(total[i], totals[i][thread + active_lanes * spacing]);
        }
    }
    if (lane == 0 && target < args.count) UNROLLED(i, KEPT) write_totals(split * args.count + target + i, total[i]);
}
