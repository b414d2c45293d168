// Running totals along the middle dimension of [outer, steps, inner]. Each thread walks one chunk of CHUNK steps,
// starting from the total of the chunks before it, which an earlier pass has left in `carried`.

void main() {
    uint outer = group * THREADS + thread, carry = outer;
    if (outer >= args.count) return;
    uint inner = fast_divmod(outer, args.inner), chunk = fast_divmod(outer, args.chunks);
    Total a = IDENTITY;
#if CARRIES
    if (chunk > 0) a = read_carried(carry - args.inner.value);
#endif
    for (uint step = chunk * CHUNK; step < min((chunk + 1) * CHUNK, args.steps); step++) {
        uint position = (outer * args.steps + step) * args.inner.value + inner;
        Total b = TO_TOTAL(read_source(position));
        a = COMBINE;
#if !TOTALS_ONLY
        write_target(position, a);
#endif
    }
#if TOTALS_ONLY
    write_target(carry, a);
#endif
}
