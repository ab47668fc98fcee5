"""What every layer may use: errors, settings, set-up messages and the C++ declarations."""
