"""What a collective call is: its operation with that one's traits, and its blocks."""


def reduces(Operation operation):
    return is_reduction(operation)
