// One pass of a stable merge sort. Each row of `steps` elements consists of sorted runs, of which WAYS become one.
// A thread takes one element, finds its rank by a binary search in each sibling run, and keeps it if that is below
// `kept`.

bool ascends(Value a, Value b) { return ASCENDS; }
bool precedes(Value a, Value b) { return DESCENDING != 0 ? ascends(b, a) : ascends(a, b); }

void main() {
    uint position = group * THREADS + thread, row = position;
    if (position >= args.count) return;
    uint place = fast_divmod(row, args.steps), own = quotient(place, args.run), rank = 0;
    Value value = read_values(position);
    for (uint run = own / WAYS * WAYS; run < (own / WAYS + 1) * WAYS; run++) {
        uint start = min(run * args.run.value, args.steps.value);
        uint low = run == own ? place : start, high = run == own ? place : min(start + args.run.value, args.steps.value);
        while (low < high) {
            uint middle = (low + high) / 2;
            Value other = read_values(position - place + middle);
            if (run < own ? !precedes(value, other) : precedes(other, value)) low = middle + 1;
            else high = middle;
        }
        rank += low - start;
    }
    if (rank >= args.kept) return;
    uint target = row * args.remaining + own / WAYS * args.kept + rank;
    write_merged(target, value);
#if FIRST
    write_merged_origins(target, Origin(place));
#else
    write_merged_origins(target, Origin(read_origins(position)));
#endif
}
