"""From a call's arguments to its result. docs/architecture.md has the order of the folders."""
