"""Choosing a number format for each weight from calibration inputs."""
