"""Runs unmodified user code on lazy images and tensors, which record its calls as ImagePlans."""
