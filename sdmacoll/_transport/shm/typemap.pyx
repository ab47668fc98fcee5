"""Copies between scattered memory, as a datatype or a strided view describes it, and packed bytes.

A registered map has a range of addresses of its own, which no memory has. They stand for its packed
bytes, so plans and messages cut it into pieces like any buffer, and only the copy looks inside.
"""

cimport cython
from libc.string cimport memcpy


cdef enum:
    MOST_MAPS = 1 << 15
    BOUNCE_BYTES = 16 << 10
    TILE = 8  # neighbouring columns that are copied together, as they share cache lines

cdef void* maps[MOST_MAPS]
cdef vector[u64] free_numbers  # these two are guarded by the GIL
cdef u64 next_number = 0


@cython.final
cdef class TypeMap:
    def __dealloc__(self):
        if self.address:
            free_numbers.push_back(self.address >> OFFSET_BITS & MOST_MAPS - 1)

    cdef void add(self, Block* block) noexcept:
        """Append a block, whose axes it merges where it can. It sets `start` and `nbytes`."""
        cdef long long low = 0, high = block.item_bytes, reach
        cdef int kept = 0, index
        cdef Axis axis
        cdef Run run
        if block.runs != NULL:
            low = high = block.runs[0].offset
            for run in block.runs[:block.run_count]:
                low, high = min(low, run.offset), max(high, run.offset + <long long>run.nbytes)
        block.start, block.nbytes = self.nbytes, block.item_bytes
        for index in range(block.axis_count):
            axis = block.axes[index]
            block.nbytes *= axis.count
            reach = <long long>(axis.count - 1) * axis.stride
            low, high = low + min(reach, 0), high + max(reach, 0)
            if axis.count == 1:
                continue
            if kept == 0 and block.runs == NULL and axis.stride == <long long>block.item_bytes:
                block.item_bytes *= axis.count
            elif kept and axis.stride == (
                    <long long>block.axes[kept - 1].count * block.axes[kept - 1].stride):
                block.axes[kept - 1].count *= axis.count
            else:
                block.axes[kept] = axis
                kept += 1
        if block.nbytes == 0:
            return
        if kept == 0:
            block.axes[0] = Axis(1, 0)
        block.axis_count = max(kept, 1)
        self.low = min(self.low if self.nbytes else <u64>-1, <u64>(block.base + low))
        self.high = max(self.high, <u64>(block.base + high))
        self.nbytes += block.nbytes
        self.blocks.push_back(block[0])

    cdef bint is_in_runs(self) noexcept:
        """Whether each block is one run of bytes."""
        cdef size_t index
        for index in range(self.blocks.size()):
            if self.blocks[index].runs != NULL or (
                    self.blocks[index].nbytes != self.blocks[index].item_bytes):
                return False
        return True

    cdef bint register(self) noexcept:
        """Returns False if too many are."""
        global next_number
        cdef u64 number = next_number
        if self.nbytes >> OFFSET_BITS or (free_numbers.empty() and number == MOST_MAPS):
            return False
        if free_numbers.empty():
            next_number += 1
        else:
            number = free_numbers.back()
            free_numbers.pop_back()
        maps[number], self.address = <void*>self, <u64>1 << 63 | number << OFFSET_BITS
        return True

    cdef void move(self, u64 start, u64 nbytes, char* packed, bint unpacks) noexcept nogil:
        """A range of its packed bytes."""
        cdef size_t index = 0, step = self.blocks.size()
        cdef const Block* block
        cdef u64 length
        while step > 1:
            index += step // 2 * (self.blocks[index + step // 2].start <= start)
            step -= step // 2
        while nbytes:
            block = &self.blocks[index]
            length = min(nbytes, block.start + block.nbytes - start)
            move_block(block, start - block.start, length, packed, unpacks)
            index, start, packed = index + 1, start + length, packed + length
            nbytes -= length


cdef inline void move_bytes(char* there, char* packed, u64 nbytes, bint unpacks) noexcept nogil:
    memcpy(there if unpacks else packed, packed if unpacks else there, nbytes)


cdef void move_item(const Block* block, char* item, u64 skipped, u64 nbytes, char* packed,
                    bint unpacks) noexcept nogil:
    cdef const Run* run = block.runs
    cdef u64 step = block.run_count if skipped else 1, length
    if run == NULL:
        move_bytes(item + skipped, packed, nbytes, unpacks)
        return
    while step > 1:
        run += step // 2 * (run[step // 2].before <= skipped)
        step -= step // 2
    skipped -= run.before
    while nbytes:
        length = min(nbytes, run.nbytes - skipped)
        move_bytes(item + run.offset + skipped, packed, length, unpacks)
        run, skipped, nbytes, packed = run + 1, 0, nbytes - length, packed + length


cdef extern from "items.h" namespace "sdmacoll" nogil:
    cdef struct Grid:
        char* first
        long long row
        long long column

    void copy_items(Grid target, Grid source, size_t rows, size_t columns, size_t width) noexcept


cdef inline void move_lines(const Block* block, char* first, u64 count, u64 lines, char* packed,
                            bint unpacks) noexcept nogil:
    """`count` items along the first axis, in each of `lines` steps along the second."""
    cdef long long width = block.item_bytes
    cdef Grid there = Grid(first, 0, block.axes[0].stride), here = Grid(packed, 0, width)
    if lines > 1:
        there = Grid(first, block.axes[0].stride, block.axes[1].stride)
        here = Grid(packed, width, count * width)
    copy_items(there if unpacks else here, here if unpacks else there, count if lines > 1 else 1,
               lines if lines > 1 else count, width)


cdef void move_block(const Block* block, u64 start, u64 nbytes, char* packed,
                     bint unpacks) noexcept nogil:
    cdef u64 places[MOST_AXES]
    cdef u64 width = block.item_bytes, number = start // width, skipped = start % width
    cdef u64 length = block.axes[0].count, count, moved
    cdef bint is_tiled = (block.axis_count > 1 and width < 64
                          and block.axes[1].stride == <long long>width)
    cdef char* item = block.base
    cdef int axis
    for axis in range(block.axis_count):
        places[axis], number = number % block.axes[axis].count, number // block.axes[axis].count
        item += <long long>places[axis] * block.axes[axis].stride
    while nbytes:
        axis, count = 0, 1
        if skipped or nbytes < width or block.runs != NULL:
            moved = min(nbytes, width - skipped)
            move_item(block, item, skipped, moved, packed, unpacks)
        elif is_tiled and places[0] == 0 and nbytes >= 2 * length * width:
            axis = 1
            count = min(<u64>TILE, block.axes[1].count - places[1], nbytes // (length * width))
            moved = count * length * width
            move_lines(block, item, length, count, packed, unpacks)
        else:
            count = length - places[0] if nbytes >= length * width else min(
                length - places[0], nbytes // width)
            moved = count * width
            move_lines(block, item, count, 1, packed, unpacks)
        skipped, nbytes, packed = 0, nbytes - moved, packed + moved
        while axis < block.axis_count:
            places[axis] += count
            item += <long long>count * block.axes[axis].stride
            if places[axis] < block.axes[axis].count:
                break
            item -= <long long>places[axis] * block.axes[axis].stride
            places[axis], axis, count = 0, axis + 1, 1


cdef inline void move_at(const char* address, u64 nbytes, char* packed,
                         bint unpacks) noexcept nogil:
    (<TypeMap>maps[<u64>address >> OFFSET_BITS & MOST_MAPS - 1]).move(
        <u64>address & (<u64>1 << OFFSET_BITS) - 1, nbytes, packed, unpacks)


cdef void copy_typed(char* target, const char* source, u64 nbytes) noexcept nogil:
    """Either address may be a map's."""
    cdef char bounce[BOUNCE_BYTES]
    cdef u64 length
    if not is_typed(<u64>source):
        if is_typed(<u64>target):
            move_at(target, nbytes, <char*>source, True)
        else:
            memcpy(target, source, nbytes)
    elif not is_typed(<u64>target):
        move_at(source, nbytes, target, False)
    else:
        while nbytes:
            length = min(nbytes, <u64>BOUNCE_BYTES)
            move_at(source, length, bounce, False)
            move_at(target, length, bounce, True)
            target, source, nbytes = target + length, source + length, nbytes - length
