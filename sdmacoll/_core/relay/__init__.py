"""Collectives across machines."""
