"""What the approximate indexes share: recall, calibration and memory."""
