"""The parts of the scripts that train, calibrate and score the starter graph models."""
