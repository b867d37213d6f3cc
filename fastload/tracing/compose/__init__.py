"""Compiles torchvision Compose pipelines into functions that build an ImagePlan directly."""
