"""What the executors of collectives share: a communicator's FIFO, and its call log."""
