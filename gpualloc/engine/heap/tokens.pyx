cdef inline Block* block_renew(PoolState* pool, Block* worn) noexcept nogil:
    """Moves a live block to another node. If the host has no memory for one, this one's generations start again."""
    if not store_reserve(&pool.blocks, 1):
        worn.generation = 0
        return worn
    cdef Block* block = <Block*>store_take(&pool.blocks)
    cdef uint32_t generation = block.generation
    block[0] = worn[0]
    block.generation = generation
    block.before.after = block
    if block.after != NULL:         # the highest entry of a stack has none
        block.after.before = block
    worn.state = SPARE
    pool.blocks.worn_out += 1
    return block
