"""Collate functions that the device tests share."""

import torch


def collate_channels_last(rows):
    images = torch.stack([values + torch.arange(len(values)) for values, _ in rows]).view(-1, 4, 50, 100)
    return [images.contiguous(memory_format=torch.channels_last)]
