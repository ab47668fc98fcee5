"""What a call is: its operation, arguments, buffers, datatypes and reduce op."""
