"""Programs that exercise the simulator from inside. tests/test_simulated_gpu.py starts them."""
