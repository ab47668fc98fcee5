"""CPU copies between the processes of one machine."""
