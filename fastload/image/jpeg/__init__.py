"""Decodes only the required region of a JPEG, with the same pixels as Pillow."""
