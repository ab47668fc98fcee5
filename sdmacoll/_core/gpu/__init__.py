"""Calls on arrays in GPU memory."""
