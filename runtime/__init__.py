"""What both commands need: config, checkpoints, devices, outputs, figures and system calls."""
