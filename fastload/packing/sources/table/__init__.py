"""Reads CSV, TSV, text and JSON tables of image paths and labels."""
