// The offset of the element that a position picks: its place along the dimensions that are not indexed, plus each
// index times its dimension's stride. False if an index is out of range, which is reported unless it means padding.

#define PICK(n) { \
    int64_t index = to_int64_t(read_index##n(position)), size = int64_t(args.size##n); \
    if (WRAPS != 0 && index < 0) index += size; \
    valid = valid && index >= 0 && index < size; \
    offset += uint(index) * args.stride##n; \
}

bool pick(uint position, out uint offset) {
    bool valid = true;
    offset = locate(args.base, position);
    PICKS
#if !PADS
    if (!valid) report_fault(args.fault);
#endif
    return valid;
}
