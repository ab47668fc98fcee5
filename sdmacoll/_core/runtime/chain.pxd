# A doubly linked list whose nodes lie inside their items, so that it never allocates.
# The list itself is a Node too, which closes the circle.

cdef struct Node:
    Node* before
    Node* after


cdef inline void clear(Node* chain) noexcept nogil:
    chain.before = chain.after = chain


cdef inline bint is_empty(const Node* chain) noexcept nogil:
    return chain.after == chain


cdef inline void append(Node* chain, Node* node) noexcept nogil:
    node.before, node.after = chain.before, chain
    chain.before.after = node
    chain.before = node


cdef inline void remove(Node* node) noexcept nogil:
    """Harmless for a node that was cleared or removed before."""
    node.before.after = node.after
    node.after.before = node.before
    clear(node)


cdef inline Node* first(Node* chain) noexcept nogil:
    return <Node*>NULL if is_empty(chain) else chain.after
