"""Tagged messages between two ranks, on put-signal."""
