"""Pins batches and transfers them to the device, between the executor and the training step."""
