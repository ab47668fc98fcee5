"""Buffer intake, planning, execution and waiting."""
