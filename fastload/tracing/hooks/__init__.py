"""The hooks that trace calls to Pillow, torchvision and `torch.nn.functional`."""
